"""From release 0.1.0. Problems keep their untagged definitions, which `Signature.read` understands."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Text, false

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.drop_column("perf_db", "seal")
    op.add_column("perf_db", Column("verified", Text, nullable=False, server_default="old"))
    op.add_column("perf_db", Column("spreads_nan", Boolean, nullable=False, server_default=false()))
    op.add_column("jobs", Column("description", Text))
    op.add_column("jobs", Column("archs", JSON))
    op.add_column("jobs", Column("skipped", JSON))
    op.add_column("tasks", Column("compilation", JSON))
