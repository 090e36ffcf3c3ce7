"""Every solver, data type, layout and direction compiles for every GPU target that it claims.

Each target gets other seeded shapes and configurations. Targets that take the same paths through the kernels
share the variants between them, unless SWEEP_TARGETS=all.
"""

import os
import re
from collections import defaultdict
from functools import cache
from itertools import islice
from random import Random

import pytest

from finfarm import kernels
from finfarm.core import TARGETS, Target
from finfarm.core.plan import Build
from finfarm.formats import parse_problem
from finfarm.operations.epilogue import Activation
from finfarm.solvers import configurations, registry, why_not
from finfarm.tuning.verifier import builds as check_builds
from tests.solvers.drawn import problems, variant

GPUS = [arch for arch in TARGETS if arch != "cpu"]
OPTIONAL = [
    "FUSED",
    "KEEP_SUBNORMALS_A",
    "KEEP_SUBNORMALS_B",
    "EPILOGUE_SCALE",
    "EPILOGUE_BIAS",
    "EPILOGUE_ADD",
]
OPTIONAL += [f"ACTIVATION_{name.upper()}" for name in Activation]
RARE = ["convfp16 -n 2 -c 16 -H 8 -W 8 -k 16 -y 1 -x 1 -u 2 -v 2 -F 2"]  # for switches that the draws miss


@cache
def plans(name, arch):
    """One for each kind of problem that the solver takes."""
    solver, target, random = registry()[name], TARGETS[arch], Random(name + arch)
    shuffled = (random.sample(alike, len(alike)) for alike in problems().values())
    taken = (
        (p for p in alike if not why_not(solver, p, target))
        for alike in shuffled
        if isinstance(alike[0], solver.kind)
    )
    chosen = [p for alike in taken for p in islice(alike, 1)]
    return [(p, solver.plan(p, target, random.choice(configurations(solver, p, target)[:4]))) for p in chosen]


def share(items, builds, arch):
    """The items that fall to a target, when dealt out over the targets that take its paths through these builds."""
    target = TARGETS[arch]
    text = "".join(kernels.source(build, target) for build in builds)
    tested = {name.lower() for name in re.findall(r"(?<!#define )HAS_(\w+)", text)}

    def paths(each):
        return each.platform, each.wave, each.features if tested & each.features or "__GFX" in text else None

    alike = [each for each in GPUS if paths(TARGETS[each]) == paths(target)]
    Random(min((build.file for build in builds), default="")).shuffle(alike)  # there may be few items
    return items if os.environ.get("SWEEP_TARGETS") == "all" else items[alike.index(arch) :: len(alike)]


@pytest.mark.slow
@pytest.mark.parametrize("arch", GPUS)
def test_a_sample_compiles(arch, pool):
    random = Random(arch)
    variants = filter(None, (plans(name, arch) for name in random.sample(list(registry()), len(registry()))))
    check_compiles([random.choice(each) for each in islice(variants, 2)], arch, pool)


@pytest.mark.full
@pytest.mark.parametrize("arch", GPUS)
def test_everything_compiles(arch, pool):
    by_solver = [plans(name, arch) for name in registry()]
    assert {variant(p) for each in by_solver for p, _ in each} == problems().keys()
    todo = [
        item
        for each in by_solver
        for item in share(each, [build for _, plan in each for build in plan.builds], arch)
    ]
    checks = list(
        dict.fromkeys(b for alike in problems().values() for p in alike[:20] for b in check_builds(p))
    )
    check_compiles(todo, arch, pool, share(checks, checks, arch))


def check_compiles(todo, arch, pool, more=()):
    target = TARGETS[arch]
    builds = {*more, *(build for _, plan in todo for build in plan.builds)}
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


@cache
def switches(file):
    """The macros that a kernel file tests, each with the file or header that tests it."""
    found, place = defaultdict(set), file
    for line in kernels.source(Build(file, package="finfarm.solvers"), TARGETS["sm_90"]).splitlines():
        if marker := re.match(r'#line \d+ "(.+)"', line):
            place = marker[1]
        for condition in re.findall(r"#(?:el)?if .*|\bif (?:constexpr )?\([^)]*", line):
            for macro in re.findall(r"\b[A-Z][A-Z_]+\b", condition):
                found[macro].add(place)
    return found


@pytest.mark.full
def test_both_sides_of_every_switch_compile(pool):
    """A macro that only some builds define counts as 0 in the others."""
    sides, builds = defaultdict(set), set()
    # Small chips make blocks take turns, and only gfx90a flushes subnormals.
    for arch, num_cu in {"gfx942": None, "sm_90": 4, "gfx1100": 1, "gfx90a": None}.items():
        target = Target.parse(arch, num_cu)
        random = Random(arch)
        for solver in registry().values():
            every = [p for alike in problems().values() for p in alike if isinstance(p, solver.kind)]
            offered = [*(parse_problem(text)[0].problem for text in RARE), *random.sample(every, len(every))]
            taken = (p for p in offered if not why_not(solver, p, target))
            for p in islice(taken, 100):
                space = configurations(solver, p, target)
                for build in (
                    b for params in random.choices(space, k=4) for b in solver.plan(p, target, params).builds
                ):
                    for macro, value in (dict.fromkeys(OPTIONAL, 0) | dict(build.defines)).items():
                        for place in switches(build.file).get(macro, ()):
                            if value in (0, 1) and value not in sides[place, macro]:
                                builds.add((build, target))
                            sides[place, macro].add(value)
    for job in [pool.submit(build, target) for build, target in builds]:
        assert job.result().kernels
    assert len(sides) > 50
    assert sorted(switch for switch, values in sides.items() if values in ({0}, {1})) == []
