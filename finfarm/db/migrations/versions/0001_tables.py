"""The first tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "campaigns",
        sa.Column("id", ID, nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("precedence", sa.Integer(), nullable=True),
        sa.PrimaryKeyConstraint("id", name="pk_campaigns"),
        sa.UniqueConstraint("label", name="uq_campaigns_label"),
    )
    op.create_table(
        "code_objects",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("arch", sa.Text(), nullable=False),
        sa.Column("toolchain", sa.Text(), nullable=False),
        sa.Column("registers", sa.Integer(), nullable=False),
        sa.Column("shared_bytes", sa.Integer(), nullable=False),
        sa.Column("spill_bytes", sa.Integer(), nullable=False),
        sa.Column("kernels", sa.JSON(), nullable=False),
        sa.Column("stored_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("binary", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name="pk_code_objects"),
    )
    op.create_table(
        "devices",
        sa.Column("id", ID, nullable=False),
        sa.Column("arch", sa.Text(), nullable=False),
        sa.Column("num_cu", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("rates", sa.JSON(), nullable=True),
        sa.PrimaryKeyConstraint("id", name="pk_devices"),
        sa.UniqueConstraint("arch", "num_cu", "name", name="uq_devices_arch"),
    )
    op.create_table(
        "imported",
        sa.Column("arch", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("num_cu", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("solvers", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("arch", "key", "num_cu", "kind", name="pk_imported"),
    )
    op.create_table(
        "problems",
        sa.Column("id", ID, nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("command", sa.Text(), nullable=False),
        sa.Column("family", sa.Text(), nullable=False),
        sa.Column("log_batch", sa.Double(), nullable=False),
        sa.Column("log_channels", sa.Double(), nullable=False),
        sa.Column("log_filters", sa.Double(), nullable=False),
        sa.Column("log_pixels", sa.Double(), nullable=False),
        sa.Column("log_taps", sa.Double(), nullable=False),
        sa.Column("log_stride", sa.Double(), nullable=False),
        sa.Column("log_groups", sa.Double(), nullable=False),
        sa.Column("definition", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_problems"),
        sa.UniqueConstraint("key", name="uq_problems_key"),
    )
    axes = ("channels", "batch", "filters", "pixels", "taps", "stride", "groups")
    op.create_index("ix_problems_family", "problems", ["family", *(f"log_{axis}" for axis in axes)])
    op.create_table(
        "builds",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["digest"], ["code_objects.digest"], name="fk_builds_digest", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("key", name="pk_builds"),
    )
    op.create_index("ix_builds_digest", "builds", ["digest"])
    op.create_table(
        "tunings",
        sa.Column("id", ID, nullable=False),
        sa.Column("problem_id", ID, nullable=False),
        sa.Column("device_id", ID, nullable=False),
        sa.Column("campaign_id", ID, nullable=False),
        sa.Column("budgets", sa.JSON(), nullable=False),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.Column("floor_ms", sa.Double(), nullable=True),
        sa.Column("revision", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("baseline", sa.JSON(), nullable=True),
        sa.Column("claim", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(
            ["campaign_id"], ["campaigns.id"], name="fk_tunings_campaign_id", ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(
            ["device_id"], ["devices.id"], name="fk_tunings_device_id", ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(
            ["problem_id"], ["problems.id"], name="fk_tunings_problem_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name="pk_tunings"),
        sa.UniqueConstraint("problem_id", "device_id", "campaign_id", name="uq_tunings_problem_id"),
    )
    op.create_table(
        "perf_db",
        sa.Column("id", ID, nullable=False),
        sa.Column("tuning_id", ID, nullable=False),
        sa.Column("solver", sa.Text(), nullable=False),
        sa.Column("params", sa.Text(), nullable=False),
        sa.Column("verdict", sa.Text(), nullable=False),
        sa.Column("time_ms", sa.Double(), nullable=True),
        sa.Column("spread_ms", sa.Double(), nullable=True),
        sa.Column("workspace", sa.BigInteger(), nullable=False),
        sa.Column("deterministic", sa.Boolean(), nullable=False),
        sa.Column("fingerprint", sa.Text(), nullable=False),
        sa.Column("seal", sa.Text(), nullable=True),
        sa.Column("toolchain", sa.Text(), nullable=True),
        sa.Column("measured_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("evidence", sa.Text(), nullable=False),
        sa.Column("plan", sa.JSON(), nullable=False),
        sa.CheckConstraint(
            "(verdict = 'ok') = (time_ms IS NOT NULL) AND "
            "(time_ms IS NULL OR time_ms > 0 AND time_ms < 1e300)",
            name=op.f("ck_perf_db_only_ok_has_a_time"),
        ),
        sa.ForeignKeyConstraint(
            ["tuning_id"], ["tunings.id"], name="fk_perf_db_tuning_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name="pk_perf_db"),
        sa.UniqueConstraint("tuning_id", "solver", "params", name="uq_perf_db_tuning_id"),
    )
    op.create_index(
        "ix_perf_db_fastest", "perf_db", ["tuning_id", "solver", "time_ms", "workspace", "deterministic"]
    )
    op.create_table(
        "find_db",
        sa.Column("tuning_id", ID, nullable=False),
        sa.Column("rank", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("perf_id", ID, nullable=False),
        sa.ForeignKeyConstraint(["perf_id"], ["perf_db.id"], name="fk_find_db_perf_id", ondelete="CASCADE"),
        sa.ForeignKeyConstraint(
            ["tuning_id"], ["tunings.id"], name="fk_find_db_tuning_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("tuning_id", "rank", name="pk_find_db"),
        sa.UniqueConstraint("perf_id", name="uq_find_db_perf_id"),
    )
    op.create_table(
        "perf_objects",
        sa.Column("perf_id", ID, nullable=False),
        sa.Column("position", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["digest"], ["code_objects.digest"], name="fk_perf_objects_digest"),
        sa.ForeignKeyConstraint(
            ["perf_id"], ["perf_db.id"], name="fk_perf_objects_perf_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("perf_id", "position", name="pk_perf_objects"),
    )
    op.create_index("ix_perf_objects_digest", "perf_objects", ["digest"])
    _farm()


def _farm() -> None:
    op.create_table(
        "farm",
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("version", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("id", name="pk_farm"),
    )
    op.create_table(
        "jobs",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=True),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("cancelled_at", sa.Double(), nullable=True),
        sa.Column("idempotency_key", sa.Text(), nullable=True),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("errors", sa.JSON(), nullable=False),
        sa.Column("refused", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_jobs"),
        sa.UniqueConstraint("idempotency_key", name="uq_jobs_idempotency_key"),
    )
    op.create_index("ix_jobs_created_at", "jobs", ["created_at"])
    op.create_table(
        "tasks",
        sa.Column("id", ID, nullable=False),
        sa.Column("identity", sa.Text(), nullable=True),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("command", sa.Text(), nullable=True),
        sa.Column("queue", sa.Text(), nullable=False),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("round", sa.Integer(), nullable=False),
        sa.Column("dispatched", sa.Boolean(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("worker", sa.Text(), nullable=True),
        sa.Column("started_at", sa.Double(), nullable=True),
        sa.Column("finished_at", sa.Double(), nullable=True),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("payload", sa.JSON(), nullable=False),
        sa.Column("result", sa.JSON(), nullable=True),
        sa.Column("fin_output", sa.JSON(), nullable=True),
        sa.PrimaryKeyConstraint("id", name="pk_tasks"),
        sa.UniqueConstraint("identity", name="uq_tasks_identity"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_tasks_state", "tasks", ["state", "dispatched", "priority"])
    op.create_table(
        "job_items",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("position", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("task_id", ID, nullable=False),
        sa.Column("label", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_job_items_job_id", ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name="fk_job_items_task_id"),
        sa.PrimaryKeyConstraint("job_id", "position", name="pk_job_items"),
    )
    op.create_index("ix_job_items_task_id", "job_items", ["task_id"])
    op.create_table(
        "workers",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("incarnation", sa.Text(), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("pid", sa.Integer(), nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("queue", sa.Text(), nullable=False),
        sa.Column("device", sa.JSON(), nullable=True),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=True),
        sa.Column("started_at", sa.Double(), nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.Column("tally", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_workers"),
    )
