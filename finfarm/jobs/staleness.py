"""Whether a stored row still describes the kernel that its solver makes today.

The test is to plan the row again and compare fingerprints. For finfarm's own solvers the outcome follows from
finfarm's files alone, so a row that has passed is sealed with a hash of itself and of those files, and the
same files need not test it again. Any other row is planned every time: a plugin's may depend on anything.
"""

import os
from collections.abc import Iterable, Iterator
from functools import cache
from hashlib import sha256
from pathlib import Path

from finfarm.db import PerfRow, Store, Tuning
from finfarm.kernels import fingerprint
from finfarm.problems import IMPORTED_AT, Problem, Target
from finfarm.solvers import registry
from finfarm.tuning.records import Candidate

_ROOT = Path(__file__).parents[1]
_PLANNERS = ("solvers", "kernels", "runtime", "backends", "problems")  # all that a solver may import


def revive(row: PerfRow, problem: Problem, target: Target) -> Candidate | None:
    """The candidate that a row measured, planned afresh; None if the row is stale."""
    solver = registry().get(row.solver)
    if solver is None or not isinstance(problem, solver.kind) or solver.why_not(problem, target):
        return None
    try:
        plan = solver.plan(problem, target, row.params)
    except (LookupError, ValueError, ArithmeticError, TypeError, AssertionError):
        return None  # the solver's parameters are no longer these
    stored = (row.fingerprint, row.workspace, row.deterministic)
    if stored != (fingerprint(plan, target), plan.workspace, plan.deterministic):
        return None
    return Candidate(row.solver, row.params, plan)


def is_fresh(row: PerfRow, problem: Problem, target: Target) -> bool:
    """What `revive` would say, for a caller that needs no plan."""
    return row.seal == _seal(row, problem, target) or revive(row, problem, target) is not None


def seal(store: Store, tuning: Tuning, revived: Iterable[PerfRow]) -> None:
    """Note that these rows have just passed `revive`."""
    own = (row for row in revived if type(registry()[row.solver]).__module__.startswith("finfarm.solvers."))
    seals = ((row, _seal(row, tuning.problem, tuning.card.target)) for row in own)
    changed = {row.id: value for row, value in seals if value != row.seal}
    if changed and _is_as_imported():
        store.set_seals(tuning, changed)


def _seal(row: PerfRow, problem: Problem, target: Target) -> str:
    asked = (problem.key, target.arch, target.platform, target.num_cu, row.solver, row.params)
    answered = (row.fingerprint, row.workspace, row.deterministic)
    return sha256(_edition() + repr((asked, answered)).encode()).hexdigest()[:32]


@cache
def _edition() -> bytes:
    """A hash of every file that goes into the plans and fingerprints of finfarm's own solvers."""
    digest = sha256()
    for path in sorted(_files()):
        digest.update(path.relative_to(_ROOT).as_posix().encode() + sha256(path.read_bytes()).digest())
    return digest.digest()


def _is_as_imported() -> bool:
    """After an edit, even one that was undone, this process may hold other code than the files do."""
    return max(path.stat().st_ctime for path in _files()) < IMPORTED_AT


def _files() -> Iterator[Path]:
    for package in _PLANNERS:
        for folder, subfolders, names in os.walk(_ROOT / package, followlinks=True):
            subfolders[:] = set(subfolders) - {"__pycache__"}
            yield from filter(
                Path.is_file, map(Path(folder).joinpath, names)
            )  # an editor's lock is a dead link
