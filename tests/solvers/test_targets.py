"""Every solver, data type, layout and direction compiles for every GPU target that it claims.

Each target gets other seeded shapes and configurations, so between them the compile-time branches are covered.
"""

import re
from collections import defaultdict
from functools import cache
from itertools import islice
from random import Random

import pytest

from finfarm import kernels
from finfarm.problems import TARGETS, Conv
from finfarm.solvers import registry
from finfarm.tuning.check import kit
from finfarm.tuning.sweep import problems_for

pytestmark = pytest.mark.slow

GPUS = [arch for arch in TARGETS if arch != "cpu"]


def kind(p):
    return p.dtype, p.x.channels_last, p.direction if isinstance(p, Conv) else p.phase


@cache
def plans(name, arch):
    """One for each kind of problem that the solver takes."""
    solver, target, random = registry()[name], TARGETS[arch], Random(name + arch)
    found = {kind(p): p for p in islice(problems_for(solver, target, random), 250)}
    return [(p, solver.plan(p, target, random.choice(solver.space(p, target)[:4]))) for p in found.values()]


@pytest.mark.parametrize("arch", GPUS)
def test_everything_compiles(arch, pool):
    target = TARGETS[arch]
    todo = [(p, plan) for name in registry() for p, plan in plans(name, arch)]
    assert len({kind(p) for p, _ in todo}) == 2 * (9 + 1 + 9)
    builds = {build for p, plan in todo for build in (*plan.builds, *kit.builds(p))}
    objects = {build: job.result() for build, job in {b: pool.submit(b, target) for b in builds}.items()}
    for p, plan in todo:
        for launch in plan.launches:
            code = objects[launch.build]
            (used,) = (used for used in code.kernels if used.kernel == launch.kernel)
            assert code.arch == arch
            assert used.registers > 0
            assert used.shared_bytes + launch.shared_bytes <= target.shared_per_block + 1024 * (
                target.platform == "nvidia"
            ), p.key


def test_the_builds_take_both_sides_of_every_switch():
    seen = defaultdict(set)
    for name in registry():
        for arch in GPUS:
            for build in (build for _, plan in plans(name, arch) for build in plan.builds):
                conditions = " ".join(
                    re.findall(
                        r"(?:#\s*(?:el)?if|\bif(?: constexpr)? \().*", kernels.source(build, TARGETS[arch])
                    )
                )
                for macro, value in build.defines:
                    if isinstance(value, int) and re.search(rf"\b{macro}\b", conditions):
                        seen[build.file, macro].add(value)
    assert len(seen) > 20
    assert not [switch for switch, values in seen.items() if values in ({0}, {1})]
