"""Pages of the perf-db and the find-db. Each row is planned again to see if it is stale, so this is slow."""

import re
from contextlib import suppress
from dataclasses import dataclass

from finfarm.core import RefusedError, Target
from finfarm.core.signature import command, describe
from finfarm.db import Store
from finfarm.db.listing import Filter, page, stored_keys
from finfarm.formats import parse_problem
from finfarm.jobs.results import Device
from finfarm.jobs.solvers import solver_names
from finfarm.jobs.staleness import is_fresh
from finfarm.service.api.errors import ApiError, as_field_error
from finfarm.service.models import Row, RowPage
from finfarm.solvers import is_dynamic

MAX_WORDS = 24


@dataclass(frozen=True)
class RowQuery:
    """The query parameters that both tables have."""

    q: str | None
    problem: str | None
    arch: str | None
    num_cu: int | None
    solver: str | None
    after: int
    before: int | None
    limit: int


def row_page(store: Store, query: RowQuery, ranked: bool, verdict: str | None) -> bytes:
    """A RowPage as JSON."""
    backwards = query.before is not None
    if backwards and query.after:
        raise ApiError(422, "before", "give `after` or `before`, not both")
    only = _filter(store, query, ranked, verdict)
    found = page(store.engine, only, query.after, query.limit + 1, query.before)
    rows = [
        Row(
            **vars(row),
            **vars(row.measurement),
            key=tuning.key,
            command=command(tuning.problem),
            description=describe(tuning.problem),
            device=Device(**tuning.card._asdict()),
            campaign=tuning.campaign,
            rank=rank,
            dynamic=is_dynamic(row.solver),
            stale=not is_fresh(row, tuning.problem, tuning.card.target),
        )
        for tuning, row, rank in (found[-query.limit :] if backwards else found[: query.limit])
    ]
    more = len(found) > query.limit
    earlier, later = (more, True) if backwards else (query.after > 0, more)
    whole = RowPage(
        rows=rows,
        previous=rows[0].id if rows and earlier else None,
        next=rows[-1].id if rows and later else None,
    )
    return whole.model_dump_json().encode()


def search_words(text: str | None) -> tuple[str, ...]:
    words = tuple(dict.fromkeys(re.findall(r"[^\s,]+", text or "")))
    if len(words) > MAX_WORDS:
        raise ApiError(422, "q", f"a search may have at most {MAX_WORDS} words")
    return words


def _filter(store: Store, query: RowQuery, ranked: bool, verdict: str | None) -> Filter:
    with as_field_error("problem"):
        keys = () if query.problem is None else _keys(store, query.problem)
    q = query.q
    if q and not keys:
        with suppress(RefusedError):  # it is not a whole key or command, so its words are searched for
            keys, q = _keys(store, q), None
    solver = query.solver
    with suppress(RefusedError):  # a solver that is gone may still have rows
        solver = solver and solver_names([solver])[0]
    with as_field_error("arch"):
        arch = None if query.arch is None else Target.parse(query.arch).arch
    return Filter(keys, arch, query.num_cu, solver, verdict, ranked, search_words(q))


def _keys(store: Store, problem: str) -> tuple[str, ...]:
    try:
        return tuple(request.problem.key for request in parse_problem(problem))
    except RefusedError:
        if problem.isprintable() and (keys := stored_keys(store.engine, problem)):
            return keys
        raise
