"""The statements that every `find` or verdict runs. They are built once, as that costs more than running one."""

from functools import reduce
from operator import add

from sqlalchemy import bindparam, delete, exists, func, select, update

from finfarm.core.operation import WEIGHTS
from finfarm.db.rows import PERF_ROWS, TUNINGS
from finfarm.db.schema import campaigns, devices, find_db, perf_db, problems, tunings
from finfarm.tuning.records import Verified

SERVED = TUNINGS.where(campaigns.c.precedence.is_not(None))
ANSWERS = SERVED.where(problems.c.key == bindparam("key")).order_by(
    campaigns.c.precedence.desc(), tunings.c.id.desc()
)
RANKED_ANSWERS = (
    ANSWERS.add_columns(*PERF_ROWS.selected_columns)
    .outerjoin(find_db, find_db.c.tuning_id == tunings.c.id)
    .outerjoin(perf_db, perf_db.c.id == find_db.c.perf_id)
    .where(devices.c.arch == bindparam("arch"), devices.c.num_cu == bindparam("num_cu"))
    .order_by(find_db.c.rank)
)

ROWS = PERF_ROWS.where(perf_db.c.tuning_id == bindparam("tuning")).order_by(
    perf_db.c.time_ms.nulls_last(), perf_db.c.id
)

_AMONG = find_db.c.tuning_id.in_(bindparam("tunings", expanding=True))
LEADERS = (
    PERF_ROWS.add_columns(perf_db.c.tuning_id)
    .join_from(find_db, perf_db, find_db.c.perf_id == perf_db.c.id)
    .where(_AMONG)
    .order_by(find_db.c.rank)
)
_leader, _other = perf_db.alias("leader"), perf_db.alias("other")
_FASTEST_WITHIN = (  # the fastest row of a leader's solver that is within the limits
    select(_other.c.id)
    .filter_by(tuning_id=_leader.c.tuning_id, solver=_leader.c.solver)
    .where(_other.c.time_ms.is_not(None), _other.c.workspace <= bindparam("max_workspace"))
    .where(_other.c.deterministic >= bindparam("deterministic"), _other.c.verified != Verified.QUICK.value)
    .order_by(_other.c.time_ms, _other.c.id)
    .limit(1)
    .scalar_subquery()
)
LEADERS_WITHIN = (
    PERF_ROWS.add_columns(perf_db.c.tuning_id)
    .select_from(find_db.join(_leader, find_db.c.perf_id == _leader.c.id))
    .join(perf_db, perf_db.c.id == _FASTEST_WITHIN)
    .where(_AMONG)
    .order_by(perf_db.c.time_ms, perf_db.c.id)
)
ARCHS = select(devices.c.arch)

_DISTANCE = reduce(
    add,
    (
        weight * func.abs(problems.c[f"log_{axis}"] - bindparam(axis))
        for axis, weight in WEIGHTS._asdict().items()
    ),
)
NEIGHBOURS = (
    SERVED.where(problems.c.family == bindparam("family"), devices.c.arch == bindparam("arch"))
    .where(problems.c.log_channels.between(bindparam("fewest"), bindparam("most")))
    .where(bindparam("radius") >= _DISTANCE, exists().where(find_db.c.tuning_id == tunings.c.id))
    .order_by(_DISTANCE, func.abs(devices.c.num_cu - bindparam("num_cu")))
    .order_by(campaigns.c.precedence.desc(), tunings.c.id)
    .limit(bindparam("limit"))
)

_WON_BY_SOLVERS = exists().where(
    find_db.c.tuning_id == tunings.c.id,
    find_db.c.perf_id == perf_db.c.id,
    perf_db.c.solver.in_(bindparam("solvers", expanding=True)),
)
_OF_LAYER = [
    problems.c.family == bindparam("family"),
    *(problems.c[f"log_{axis}"] == bindparam(axis) for axis in ("channels", "filters", "taps", "groups")),
]
SAME_LAYER = (
    SERVED.where(*_OF_LAYER, _WON_BY_SOLVERS)
    .where(devices.c.arch == bindparam("arch"), devices.c.num_cu == bindparam("num_cu"))
    .order_by(_DISTANCE, campaigns.c.precedence.desc(), tunings.c.id)
)
LAYER_STAMP = (
    select(problems.c.key, tunings.c.id, tunings.c.revision, campaigns.c.precedence)
    .select_from(tunings.join(problems).join(campaigns))
    .where(*_OF_LAYER)
)

_FASTEST = (perf_db.c.time_ms, perf_db.c.id)
_PLACE = func.row_number().over(partition_by=perf_db.c.solver, order_by=_FASTEST).label("place")
_TIMED = (
    select(perf_db.c.tuning_id, *_FASTEST, _PLACE)
    .where(perf_db.c.tuning_id == bindparam("tuning"), perf_db.c.time_ms.is_not(None))
    .where(perf_db.c.verified != Verified.QUICK.value)
    .subquery()
)
_RANK = func.row_number().over(order_by=_TIMED.c["time_ms", "id"])
RANK_AGAIN = (
    delete(find_db).where(find_db.c.tuning_id == bindparam("tuning")),
    find_db.insert().from_select(
        ["tuning_id", "rank", "perf_id"],
        select(_TIMED.c.tuning_id, _RANK, _TIMED.c.id).where(_TIMED.c.place == 1),
    ),
    update(tunings).where(tunings.c.id == bindparam("tuning")).values(revision=tunings.c.revision + 1),
)
