"""Prometheus metrics. They are read from the database, so any server reports for the whole farm."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from finfarm.db import Store
from finfarm.db.farm import State, Workers
from finfarm.service.api.documents import busy_share, queues
from finfarm.tuning.records import Verdict


class FarmCollector(Collector):
    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        workers = Workers(self._store.engine).all()

        depth = GaugeMetricFamily("finfarm_queue_depth", "Unfinished tasks", labels=["queue", "state"])
        for queue in queues(self._store):
            depth.add_metric([queue.name, State.QUEUED], queue.queued)
            depth.add_metric([queue.name, State.RUNNING], queue.running)

        known = GaugeMetricFamily("finfarm_workers", "Known workers", labels=["queue", "state"])
        for labels, number in Counter((worker.queue, worker.state) for worker in workers).items():
            known.add_metric(labels, number)

        each = ["worker", "queue"]
        on_tasks = CounterMetricFamily("finfarm_task_seconds", "Time spent on tasks", labels=each)
        on_device = CounterMetricFamily(
            "finfarm_device_seconds", "Time spent verifying and timing", labels=each
        )
        share = GaugeMetricFamily(
            "finfarm_device_busy_ratio", "That time over the worker's uptime", labels=each
        )
        verdicts = CounterMetricFamily("finfarm_verdicts", "Verdicts given", labels=[*each, "verdict"])
        for worker in workers:
            own = [worker.id, worker.queue]
            on_tasks.add_metric(own, worker.tally.get("task_seconds", 0))
            if worker.device:
                on_device.add_metric(own, worker.tally.get("device_seconds", 0))
                share.add_metric(own, busy_share(worker, "device_seconds"))
                for verdict in Verdict:
                    verdicts.add_metric([*own, verdict], worker.tally.get(verdict, 0))
        yield from (depth, known, on_tasks, on_device, share, verdicts)
