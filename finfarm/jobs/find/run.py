"""From a problem to the kernel that should run it here."""

from finfarm.backends.base import CodeObject, DeviceInfo
from finfarm.core import Problem
from finfarm.core.plan import Plan
from finfarm.db import Store
from finfarm.jobs.find.lookup import NO_LIMITS, Limits, choose
from finfarm.tuning.compiler import CompilePool


def kernel(
    store: Store, problem: Problem, device: DeviceInfo, limits: Limits = NO_LIMITS
) -> tuple[Plan, tuple[CodeObject, ...]]:
    """The measured winner or another size's dynamic one, as it was verified; else the prediction, compiled."""
    choice = choose(store, problem, device.target, limits, device.name)
    plan = choice.candidates[0].plan
    if choice.rows:
        [objects] = store.objects.of_rows([choice.rows[0].id]).values()
        return plan, objects
    with CompilePool(workers=len(plan.builds)) as pool:
        return plan, pool.compile(plan, device.target)
