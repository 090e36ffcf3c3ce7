"""Health, metrics, workers, queues and pruning."""

from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest

from finfarm import __version__
from finfarm.service.api import documents
from finfarm.service.api.context import TheFarm
from finfarm.service.api.metrics import FarmCollector
from finfarm.service.logs import log
from finfarm.service.models import Access, Health, Pruned, QueueList, WorkerList

router = APIRouter(tags=["operations"])


@router.get("/healthz")
@router.head("/healthz", include_in_schema=False)
async def check_health(farm: TheFarm) -> Health:
    """200 while the database answers and its disk has room."""
    await farm.monitor.check_health()
    return Health(version=__version__)


@router.get("/v1/access", include_in_schema=False)
async def get_access(request: Request) -> Access:
    """What the caller's token allows. It is private to the dashboard."""
    return Access(may_write=request.state.may_write)


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(farm: TheFarm) -> PlainTextResponse:
    """The whole farm's figures, for Prometheus."""
    return PlainTextResponse(
        generate_latest(FarmCollector(farm.store)), media_type="text/plain; version=0.0.4"
    )


@router.get("/v1/workers")
def list_workers(farm: TheFarm) -> WorkerList:
    """Every known worker, including those that have left."""
    return WorkerList(workers=documents.workers(farm.store))


@router.get("/v1/queues")
def list_queues(farm: TheFarm) -> QueueList:
    """Each queue's workers and unfinished tasks."""
    return QueueList(queues=documents.queues(farm.store))


@router.post("/v1/prune")
def prune(farm: TheFarm, older_than_days: Annotated[float, Query(ge=0, le=10_000)]) -> Pruned:
    """Delete ended jobs, workers that have left, and code objects that no result uses. Results stay."""
    age = timedelta(days=older_than_days)
    pruned = Pruned(
        jobs=farm.jobs.prune(age.total_seconds()),
        workers=farm.workers.prune(age.total_seconds()),
        code_objects=farm.store.objects.prune(age),
    )
    farm.engine.prune(age)
    log.info("pruned", extra=pruned.model_dump())
    return pruned
