"""The farm's own state: jobs, the tasks that they share, and the workers that run them."""

from finfarm.db.farm.jobs import Item, Jobs, KeyReusedError, QueueFullError, Submission, Work
from finfarm.db.farm.tables import OPEN, Record, State
from finfarm.db.farm.tasks import Ending, Task, Tasks
from finfarm.db.farm.workers import Member, Pulse, Status, Workers

__all__ = [
    "OPEN",
    "Ending",
    "Item",
    "Jobs",
    "KeyReusedError",
    "Member",
    "Pulse",
    "QueueFullError",
    "Record",
    "State",
    "Status",
    "Submission",
    "Task",
    "Tasks",
    "Work",
    "Workers",
]
