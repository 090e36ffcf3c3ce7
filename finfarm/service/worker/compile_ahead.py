"""Compiling for a task that still waits for its device."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from itertools import chain

from finfarm.backends.base import CodeObject
from finfarm.core import Target
from finfarm.db import Store
from finfarm.jobs.find.neighbours import examples
from finfarm.jobs.solvers import usable
from finfarm.jobs.tune.tuner import stored_rows
from finfarm.service.work import TuneWork, problem_of
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.predict import hints
from finfarm.tuning.search import Configurations


def compile_ahead(store: Store, pool: CompilePool, work: TuneWork, check: Callable[[], None]) -> None:
    """For as long as the budget, compile the candidates in the order that a search begins with."""
    problem, target = problem_of(work), Target.parse(work.arch, work.num_cu)
    solvers = usable(problem, target, work.solvers)
    for tuning in store.served(problem):
        same_card = (tuning.card.arch, tuning.card.num_cu) == (target.arch, target.num_cu)
        if same_card and not stored_rows(store, tuning).behind(solvers, work.budget):
            return
    hinted = hints(problem, target, solvers, examples(store, problem, target))
    choices = Configurations(problem, target, solvers, hinted)
    end, pending = time.monotonic() + work.budget, deque[Future[CodeObject]]()
    for point in chain(choices.openers(), iter(choices.strategy.propose, None)):
        check()
        if time.monotonic() > end:
            break
        pending += (pool.submit(build, target) for build in choices.candidate(point).plan.builds)
        while len(pending) > pool.workers:
            wait([pending.popleft()])
    wait(pending)
