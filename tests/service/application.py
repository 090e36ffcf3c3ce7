import asyncio
import pickle
from contextlib import closing

from fastapi.testclient import TestClient
from sqlalchemy import select

from finfarm import __version__
from finfarm.db.farm import Tasks, WorkerInfo, WorkerReport, Workers
from finfarm.db.farm.tables import tasks
from finfarm.jobs.results import Device
from finfarm.service.api.app import create_app
from finfarm.service.settings import Settings
from finfarm.service.work import queue_for
from finfarm.service.worker.runner import JobRunner


class Api(TestClient):
    """The application in this process, where the test plays the workers' part."""

    query_names = None  # the same for every application, and longer to work out than most tests take

    def __init__(self, store, **settings):
        super().__init__(create_app(store, Settings(**settings)), base_url="http://127.0.0.1:8000")
        self.app.query_names = Api.query_names = Api.query_names or self.app.query_names
        self.store = store
        self.app.state.farm.subprocesses.run = self._run_in_thread

    async def _run_in_thread(self, _pool, function, *args, **kwargs):
        """Starting a subprocess for each test would take too long. The `farm` fixture has real ones."""
        args, kwargs = pickle.loads(pickle.dumps((args, kwargs)))
        return await asyncio.to_thread(function, self.store, *args, **kwargs)

    def submit(self, body, **query):
        return self.post("/v1/jobs", params=query, **{"json" if isinstance(body, list) else "content": body})

    def add_worker(self, arch, num_cu, timeout=3600, **report):
        device = Device(arch=arch, num_cu=num_cu)
        info = WorkerInfo(queue_for(device), "host", 1, __version__, queue_for(device), device.model_dump())
        Workers(self.store.engine).join(info, WorkerReport(**report), timeout)

    def queued(self):
        with self.store.engine.connect() as connection:
            return connection.execute(
                select(tasks).where(tasks.c.state == "queued").order_by(tasks.c.id)
            ).all()

    def run_tasks(self, device=None):
        table = Tasks(self.store.engine)
        with closing(JobRunner(self.store, device)) as runner:
            for row in self.queued():
                if row.queue == queue_for(runner.device):
                    task = table.claim(row.id, row.round, row.queue)
                    table.finish(task, runner.run(task, lambda: None))
