"""The farm's own state: jobs, the tasks that they share, and the workers that run them."""

from finfarm.db.farm.jobs import Item, Jobs, KeyReusedError, QueueFullError, Submission, Work
from finfarm.db.farm.tables import OPEN, Record, State
from finfarm.db.farm.tasks import Task, TaskResult, Tasks
from finfarm.db.farm.workers import Status, WorkerInfo, WorkerReport, Workers

__all__ = [
    "OPEN",
    "Item",
    "Jobs",
    "KeyReusedError",
    "QueueFullError",
    "Record",
    "State",
    "Status",
    "Submission",
    "Task",
    "TaskResult",
    "Tasks",
    "Work",
    "WorkerInfo",
    "WorkerReport",
    "Workers",
]
