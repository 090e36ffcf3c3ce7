"""From release 0.1.0. Problems keep their untagged definitions, which `Signature.read` understands."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Integer, PrimaryKeyConstraint, Text, false, text

revision = "0002"
down_revision = "0001"

_MOST_PAIRS = {  # of compute units, on the largest chip of each RDNA arch
    **{"gfx1010": 20, "gfx1011": 20, "gfx1012": 12, "gfx1013": 20, "gfx1030": 40, "gfx1031": 20},
    **{"gfx1032": 16, "gfx1033": 4, "gfx1034": 8, "gfx1035": 6, "gfx1036": 1, "gfx1100": 48},
    **{"gfx1101": 30, "gfx1102": 16, "gfx1103": 6, "gfx1150": 8, "gfx1151": 20, "gfx1152": 4},
    **{"gfx1153": 2, "gfx1200": 16, "gfx1201": 32},
}


def _count_imported_rdna_in_pairs() -> None:
    """0.1.0 stored a newer RDNA file's rows under its physical count of compute units, where `find` never looked."""
    connection = op.get_bind()
    physical = "arch = :arch AND num_cu > :most AND num_cu <= 2 * :most AND num_cu % 2 = 0"
    same_row = "arch = :arch AND num_cu = :num_cu AND kind = :kind AND key = :key"
    for arch, most in _MOST_PAIRS.items():
        limits = {"arch": arch, "most": most}
        rows = connection.execute(
            text(f"SELECT num_cu, kind, key, solvers FROM imported WHERE {physical}"), limits
        ).all()
        connection.execute(text(f"DELETE FROM imported WHERE {physical}"), limits)
        for num_cu, kind, key, solvers in rows:
            place = {"arch": arch, "num_cu": num_cu // 2, "kind": kind, "key": key}
            older = connection.scalar(text(f"DELETE FROM imported WHERE {same_row} RETURNING solvers"), place)
            items = {item.partition(":")[0]: item for item in f"{older or solvers};{solvers}".split(";")}
            connection.execute(
                text(
                    "INSERT INTO imported (arch, num_cu, kind, key, solvers) "
                    "VALUES (:arch, :num_cu, :kind, :key, :solvers)"
                ),
                place | {"solvers": ";".join(items.values())},
            )


def upgrade() -> None:
    op.drop_column("perf_db", "seal")
    op.add_column("perf_db", Column("verified", Text, nullable=False, server_default="old"))
    op.add_column("perf_db", Column("spreads_nan", Boolean, nullable=False, server_default=false()))
    _count_imported_rdna_in_pairs()
    with op.batch_alter_table("imported") as table:
        table.drop_constraint("pk_imported", type_="primary")
        table.create_primary_key("pk_imported", ["key", "arch", "num_cu", "kind"])
    op.create_table(
        "imported_names",
        Column("arch", Text, nullable=False),
        Column("num_cu", Integer, nullable=False, autoincrement=False),
        Column("base", Text, nullable=False),
        Column("version", Text, nullable=False),
        PrimaryKeyConstraint("arch", "num_cu", "base", "version", name="pk_imported_names"),
    )
    op.add_column("jobs", Column("description", Text))
    op.add_column("jobs", Column("archs", JSON))
    op.add_column("jobs", Column("skipped", JSON))
    op.add_column("tasks", Column("compilation", JSON))
