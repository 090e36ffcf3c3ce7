from sqlalchemy import inspect

from finfarm.backends.base import CodeObject, DeviceInfo, Resources
from finfarm.core import TARGETS
from finfarm.core.plan import Buffer, Build, Clear, Launch, Plan, Scalar, Setting
from finfarm.db.schema import metadata
from finfarm.formats import parse_problem
from finfarm.tuning.records import Candidate, Measurement, Outcome, Verdict

DEVICE = DeviceInfo(TARGETS["gfx942"], "MI300X", "0", 2**37, 2**28, 2e9)
CONV = parse_problem("convfp16 -n 2 -c 16 -H 8 -W 8 -k 8 -F 1")[0].problem
ARGS = (Buffer("x", 16), Buffer(None), Scalar("i64", 2**40), Scalar("float", 0.5), Setting("epsilon"))
STEPS = (
    Clear(Buffer("y"), 64),
    Launch(Build.of("prelude/common.h", {"A": 1, "T": "half"}), "k", (1, 2, 3), 64, ARGS),
)
CODE = CodeObject(b"\x7fELF\0", "gfx942", (Resources("a", 40, 0, 8), Resources("b", 24, 1024, 0)), "cc 1")


def outcome(solver, time_ms, verdict=Verdict.OK, objects=(CODE,), evidence="", **params):
    candidate = Candidate(solver, params, Plan(STEPS, workspace=2**33))
    return Outcome(candidate, Measurement(verdict, time_ms, evidence=evidence), objects)


def structure(engine):
    """All that a database tells of finfarm's tables, where Alembic's comparison would skip checks and defaults."""
    inspector, found = inspect(engine), {}
    for table in metadata.tables:
        found[table] = inspector.get_pk_constraint(table)
        for part in ("columns", "indexes", "foreign_keys", "unique_constraints", "check_constraints"):
            found[table, part] = sorted(map(repr, getattr(inspector, f"get_{part}")(table)))
    return found
