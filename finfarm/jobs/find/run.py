"""From a problem to the kernel that should run it here."""

from finfarm.backends.base import DeviceInfo
from finfarm.core import Problem
from finfarm.core.plan import Plan
from finfarm.db import Store
from finfarm.jobs.exchange.bundling import pack_resized
from finfarm.jobs.find.lookup import NO_LIMITS, Limits, choose
from finfarm.tuning.compiler import CompilePool


def kernel(
    store: Store, problem: Problem, device: DeviceInfo, limits: Limits = NO_LIMITS
) -> tuple[Plan, list[bytes]]:
    """The measured winner or another size's dynamic one, as it was verified; else the prediction, compiled."""
    if resized := pack_resized(
        store, problem, device, unless_tuned=True
    ):  # what `choose` would find, but quickly
        winner, contents = resized
        if limits.allow(winner.plan):
            return winner.plan, contents.code_of(winner)
    choice = choose(store, problem, device.target, limits, device.name)
    plan = choice.candidates[0].plan
    if choice.rows:
        [objects] = store.objects.of_rows([choice.rows[0].id]).values()
    else:
        with CompilePool(workers=len(plan.builds)) as pool:
            objects = pool.compile(plan, device.target)
    return plan, [code.binary for code in objects]
