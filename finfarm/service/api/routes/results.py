"""Reading what is known: the best kernel, and the rows behind it."""

from contextlib import suppress
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response

from finfarm.core import TARGETS, RefusedError, Target
from finfarm.db.listing import Filter, page
from finfarm.formats import command, parse_problem
from finfarm.jobs.find.lookup import Limits
from finfarm.jobs.results import Device, Report, Result
from finfarm.jobs.solvers import catalogue, solver_names
from finfarm.jobs.staleness import is_fresh
from finfarm.service.api.context import Farm, TheFarm
from finfarm.service.api.errors import as_field_error
from finfarm.service.api.routes.parameters import MAX_INTEGER, After, Arch, NumCu, PageSize
from finfarm.service.models import Row, RowPage, SolverList, TargetInfo, TargetList
from finfarm.tuning.records import Verdict

router = APIRouter(prefix="/v1", tags=["results"])

_PROBLEM = Query(
    max_length=4000,
    description="A key or a driver command",
    examples=["conv -n 8 -c 16 -H 14 -W 14 -k 16 -F 1"],
)


@router.get("/find", response_model=Report[Result])
async def find_best(
    farm: TheFarm,
    problem: Annotated[str, _PROBLEM],
    arch: Arch = None,
    num_cu: NumCu = None,
    max_workspace: Annotated[int | None, Query(ge=0, le=MAX_INTEGER, description="In bytes")] = None,
    deterministic: bool = False,
) -> Response:
    """The best known kernel for each direction of a problem, at once: measured, or else predicted."""
    body = await farm.answers.find(problem, arch, num_cu, Limits(max_workspace, deterministic))
    return Response(body, media_type="application/json")


def _filter(
    problem: Annotated[str | None, _PROBLEM] = None,
    arch: Arch = None,
    num_cu: NumCu = None,
    solver: Annotated[str | None, Query(pattern=r"^\w+$", max_length=128)] = None,
) -> Filter:
    with as_field_error("problem"):
        keys = () if problem is None else tuple(request.problem.key for request in parse_problem(problem))
    with suppress(RefusedError):  # a solver that is gone may still have rows
        solver = solver and solver_names([solver])[0]
    with as_field_error("arch"):
        return Filter(keys, None if arch is None else Target.parse(arch).arch, num_cu, solver)


@router.get("/find-db")
def list_find_db(
    farm: TheFarm, only: Annotated[Filter, Depends(_filter)], after: After = 0, limit: PageSize = 100
) -> RowPage:
    """Each solver's best on each problem and device, with its rank. /v1/imported has the imported rows."""
    return _rows(farm, replace(only, ranked=True), after, limit)


@router.get("/perf-db")
def list_perf_db(
    farm: TheFarm,
    only: Annotated[Filter, Depends(_filter)],
    verdict: Verdict | None = None,
    after: After = 0,
    limit: PageSize = 100,
) -> RowPage:
    """Every candidate that was tried, with its verdict."""
    return _rows(farm, replace(only, verdict=verdict), after, limit)


@router.get("/solvers")
def list_solvers() -> SolverList:
    return SolverList(solvers=catalogue())


@router.get("/targets")
def list_targets() -> TargetList:
    """The chips that finfarm compiles for."""
    return TargetList(
        targets=[
            TargetInfo.model_validate(vars(t) | {"features": sorted(t.features)}) for t in TARGETS.values()
        ]
    )


def _rows(farm: Farm, only: Filter, after: int, limit: int) -> RowPage:
    found = page(farm.store.engine, only, after, limit + 1)
    rows = [
        Row(
            **vars(row),
            **vars(row.measurement),
            key=tuning.problem.key,
            command=command(tuning.problem),
            device=Device(**tuning.card._asdict()),
            campaign=tuning.campaign,
            rank=rank,
            stale=not is_fresh(row, tuning.problem, tuning.card.target),
        )
        for tuning, row, rank in found[:limit]
    ]
    return RowPage(rows=rows, next=rows[-1].id if len(found) > limit else None)
