"""Choose a problem and a configuration for a solver, and compile mutants of that plan."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from random import Random

from finfarm import backends, kernels
from finfarm.backends.base import CodeObject, CompileError
from finfarm.core import TARGETS, Problem, Target
from finfarm.core.plan import Build, Plan
from finfarm.solvers import Params, Solver, configurations, registry
from finfarm.tuning.sweep import problems_for
from tests.mutation.edits import Edit, edits, live_lines

ARCHS = ("sm_90", "gfx942", "sm_90", "gfx1100", "gfx1201")
MAX_ELEMENTS, MAX_FLOPS = 50_000, 2e6
WEIGHTS = {"operator": 3, "bound": 4, "guard": 4, "index": 3, "rounding": 1, "statement": 2, "barrier": 2}


@dataclass(frozen=True)
class Mutant:
    edit: Edit
    objects: tuple[CodeObject, ...]  # the plan's, one of them edited


@dataclass(frozen=True)
class Family:
    """One plan of a solver, and its mutants."""

    solver: str
    params: Params
    problem: Problem
    target: Target
    plan: Plan
    objects: tuple[CodeObject, ...]
    mutants: tuple[Mutant, ...]
    discarded: Counter[str]

    def __str__(self) -> str:
        return f"{self.solver} {self.params} for {self.target.arch}, {self.problem.key}"


def family(name: str, seed: int, size: int) -> Family:
    """Up to `size` mutants, whose binaries differ from the original's and from each other's."""
    solver, random = registry()[name], Random(f"{name} {seed}")
    target, problem = _problem(solver, seed, random)
    params = random.choice(configurations(solver, problem, target))
    plan = solver.plan(problem, target, params)
    objects = tuple(compiled(build, target) for build in plan.builds)
    seen = {code.digest for code in objects}
    mutants, discarded = [], Counter()
    for position, build, edit in _random_edits(plan, target, random):
        if len(mutants) == size:
            break
        try:
            code = compiled(build, target)
        except CompileError:
            discarded["edits that did not compile"] += 1
            continue
        if code.digest in seen:
            discarded["edits that gave no new binary"] += 1
            continue
        seen.add(code.digest)
        mutants.append(Mutant(edit, (*objects[:position], code, *objects[position + 1 :])))
    return Family(name, params, problem, target, plan, objects, tuple(mutants), discarded)


def _problem(solver: Solver, seed: int, random: Random) -> tuple[Target, Problem]:
    """The largest of a few small problems, so that loops turn more than once. The archs take turns."""
    for turn in range(len(ARCHS)):
        target = TARGETS[ARCHS[(seed + turn) % len(ARCHS)]].imitated(num_cu=2 + 2 * (seed % 2))
        problems = problems_for(solver, target, random)
        small = (
            p for p in problems if p.flops <= MAX_FLOPS and sum(t.size for t in p.tensors) <= MAX_ELEMENTS
        )
        if drawn := list(islice(small, 4)):
            return target, max(drawn, key=lambda problem: problem.flops)
    raise LookupError(f"{solver.name} accepts no small problem")


def _random_edits(plan: Plan, target: Target, random: Random) -> Iterator[tuple[int, Build, Edit]]:
    """All edits, each with the edited build and its position. The kind is drawn first, so rare ones come up."""
    by_kind = defaultdict(list)
    for position, build in enumerate(plan.builds):
        source = kernels.source(build, target)
        text = source[source.index(f'#line 1 "{build.file}"') :]
        for edit in edits(text, live_lines(source)):
            by_kind[edit.kind].append((position, text, edit))
    while kinds := [kind for kind in WEIGHTS if by_kind[kind]]:
        (kind,) = random.choices(kinds, [WEIGHTS[kind] for kind in kinds])
        position, text, edit = by_kind[kind].pop(random.randrange(len(by_kind[kind])))
        yield position, replace(plan.builds[position], source=edit.apply(text)), edit


def compiled(build: Build, target: Target) -> CodeObject:
    return backends.compile_source(kernels.source(build, target), target)
