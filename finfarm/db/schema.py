"""The tables. A test checks that the migrations in migrations/versions build the same."""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    DateTime,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    PrimaryKeyConstraint,
    Table,
    Text,
    UniqueConstraint,
    false,
)

from finfarm.core.operation import Shape

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "ix": "ix_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "ck": "ck_%(table_name)s_%(constraint_name)s",
    }
)

ID = BigInteger().with_variant(Integer(), "sqlite")  # SQLite numbers only an INTEGER key by itself


def _required(name: str, kind: Any, **options: Any) -> Column[Any]:
    return Column(name, kind, nullable=False, **options)


def _part_of(name: str, parent: str, **options: Any) -> Column[Any]:
    return Column(name, ID, ForeignKey(parent, ondelete="CASCADE"), nullable=False, **options)


problems = Table(
    "problems",
    metadata,
    Column("id", ID, primary_key=True),
    _required("key", Text, unique=True),
    _required("command", Text),
    _required("family", Text),  # neighbours are sought within one
    *(_required(f"log_{axis}", Double) for axis in Shape._fields),
    _required("definition", JSON),
    Index(  # a search for neighbours reads this alone, over a range of channels
        "ix_problems_family",
        *("family", "log_channels", "log_batch", "log_filters"),
        *("log_pixels", "log_taps", "log_stride", "log_groups"),
    ),
)

devices = Table(
    "devices",
    metadata,
    Column("id", ID, primary_key=True),
    _required("arch", Text),
    _required("num_cu", Integer),
    _required("name", Text),
    Column("rates", JSON),  # as measured on it: what its floors are made from
    UniqueConstraint("arch", "num_cu", "name"),
)

campaigns = Table(
    "campaigns",
    metadata,
    Column("id", ID, primary_key=True),
    _required("label", Text, unique=True),  # "" holds the results that were given no label
    Column("precedence", Integer),  # `find` takes the highest; null is not served
)

tunings = Table(
    "tunings",
    metadata,
    Column("id", ID, primary_key=True),
    _part_of("problem_id", "problems.id"),
    _part_of("device_id", "devices.id"),
    _part_of("campaign_id", "campaigns.id"),
    _required("budgets", JSON),  # for each solver, the budget of its finished search; null is exhaustive
    _required("seconds", Double),  # what those searches really took
    Column("floor_ms", Double),
    _required("revision", BigInteger, server_default="0"),  # rises whenever its perf-db rows change
    Column("baseline", JSON),  # the vendor library's time, which is never served as a winner
    Column("claim", Text),  # keeps changing while some process is tuning
    UniqueConstraint("problem_id", "device_id", "campaign_id"),
)

perf_db = Table(
    "perf_db",
    metadata,
    Column("id", ID, primary_key=True),
    _part_of("tuning_id", "tunings.id"),
    _required("solver", Text),
    _required("params", Text),  # JSON with sorted keys, so that equal parameters are equal text
    _required("verdict", Text),
    Column("time_ms", Double),
    Column("spread_ms", Double),
    _required("workspace", BigInteger),
    _required("deterministic", Boolean),
    _required("fingerprint", Text),
    Column("toolchain", Text),
    _required("measured_at", DateTime(timezone=True)),
    _required("evidence", Text),
    _required("plan", JSON),
    _required("verified", Text, server_default="old"),  # which trials it has passed; `quick` is not served
    _required("spreads_nan", Boolean, server_default=false()),
    UniqueConstraint("tuning_id", "solver", "params"),
    Index("ix_perf_db_fastest", "tuning_id", "solver", "time_ms", "workspace", "deterministic"),
    # PostgreSQL puts NaN above every number, and SQLite stores it as null.
    CheckConstraint(
        "(verdict = 'ok') = (time_ms IS NOT NULL) AND (time_ms IS NULL OR time_ms > 0 AND time_ms < 1e300)",
        name="only_ok_has_a_time",
    ),
)

find_db = Table(
    "find_db",
    metadata,
    _part_of("tuning_id", "tunings.id", primary_key=True),
    _required("rank", Integer, primary_key=True, autoincrement=False),  # 1 is the fastest solver
    _part_of("perf_id", "perf_db.id", unique=True),
)

code_objects = Table(
    "code_objects",
    metadata,
    Column("digest", Text, primary_key=True),  # SHA-256 of the binary
    _required("arch", Text),
    _required("toolchain", Text),
    _required("registers", Integer),  # these three: the most that any of its kernels uses
    _required("shared_bytes", Integer),
    _required("spill_bytes", Integer),
    _required("kernels", JSON),
    _required("stored_at", DateTime(timezone=True)),
    _required("binary", LargeBinary),
)

perf_objects = Table(
    "perf_objects",
    metadata,
    _part_of("perf_id", "perf_db.id", primary_key=True),
    _required("position", Integer, primary_key=True, autoincrement=False),  # among the plan's builds
    Column("digest", Text, ForeignKey("code_objects.digest"), nullable=False, index=True),
)

builds = Table(
    "builds",
    metadata,
    Column("key", Text, primary_key=True),  # the compile pool's hash of source, target and toolchain
    Column("digest", Text, ForeignKey("code_objects.digest", ondelete="CASCADE"), nullable=False, index=True),
)

imported = Table(
    "imported",
    metadata,
    _required("arch", Text),  # any arch, not only a target's
    _required("key", Text),  # as the file spells it
    _required("num_cu", Integer),
    _required("kind", Text),  # fdb or perfdb
    _required("solvers", Text),  # SOLVER:VALUE;SOLVER:VALUE…
    # With the arch first, PostgreSQL may read all of an arch's rows to find a list of keys.
    PrimaryKeyConstraint("key", "arch", "num_cu", "kind"),
)

imported_names = Table(  # the names of the imported files, which an export for MIOpen takes
    "imported_names",
    metadata,
    _required("arch", Text, primary_key=True),
    _required("num_cu", Integer, primary_key=True, autoincrement=False),
    _required("base", Text, primary_key=True),
    _required("version", Text, primary_key=True),  # "" for a system database
)
