"""From release 0.1.0. Problems keep their untagged definitions, which `Signature.read` understands."""

from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.drop_column("perf_db", "seal")
