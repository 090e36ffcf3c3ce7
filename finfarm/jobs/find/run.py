"""From a problem to the kernel that should run it here."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from finfarm.backends.base import DeviceInfo
from finfarm.core import Problem
from finfarm.core.plan import Plan
from finfarm.core.registry import operation_of
from finfarm.db import Store
from finfarm.jobs.exchange.bundling import pack
from finfarm.jobs.find.lookup import NO_LIMITS, Limits, choose
from finfarm.jobs.find.neighbours import other_sizes
from finfarm.jobs.resizing import Resizer, layer_of
from finfarm.tuning.compiler import CompilePool


@dataclass(frozen=True)
class TunedLayer:
    """What a store holds for all sizes of a layer that has dynamic winners."""

    resizer: Resizer
    family: str
    keys: frozenset[str]  # of the family's sizes that were tuned

    def is_new(self, problem: Problem) -> bool:
        return problem.key not in self.keys and operation_of(problem).family(problem) == self.family


def tuned_layer(store: Store, layer: Problem | None, device: DeviceInfo) -> TunedLayer | None:
    """It takes one quick query, unless the layer's results have changed."""
    return _read(store, layer, device, store.layer_stamp(layer)) if layer else None


@lru_cache(maxsize=1024)
def _read(
    store: Store, layer: Problem, device: DeviceInfo, stamp: frozenset[tuple[Any, ...]]
) -> TunedLayer | None:
    contents = pack(store, other_sizes(store, layer, device.target, device.name), dynamic=True)
    keys = frozenset(key for key, *_ in stamp)
    return TunedLayer(Resizer(contents), operation_of(layer).family(layer), keys) if contents else None


def kernel(
    store: Store, problem: Problem, device: DeviceInfo, limits: Limits = NO_LIMITS
) -> tuple[Plan, list[bytes]]:
    """The measured winner or another size's dynamic one, as it was verified; else the prediction, compiled."""
    if (layer := tuned_layer(store, layer_of(problem), device)) and layer.is_new(problem):
        winner = layer.resizer.winner(problem)  # the one that `choose` would find, in much less time
        if winner and limits.allow(winner.plan):
            return winner.plan, layer.resizer.contents.code_of(winner)
    choice = choose(store, problem, device.target, limits, device.name)
    plan = choice.candidates[0].plan
    if choice.rows:
        [objects] = store.objects.of_rows([choice.rows[0].id]).values()
    else:
        with CompilePool(workers=len(plan.builds)) as pool:
            objects = pool.compile(plan, device.target)
    return plan, [code.binary for code in objects]
