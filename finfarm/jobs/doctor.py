"""A check of this machine: the database, each compiler, and each device."""

import os
from collections.abc import Callable, Iterator
from functools import partial

from pydantic import BaseModel

from finfarm import backends
from finfarm.core import TARGETS, RefusedError, Target
from finfarm.core.plan import Plan
from finfarm.core.registry import parse_key
from finfarm.db import Location, Store
from finfarm.jobs.solvers import usable
from finfarm.kernels import source
from finfarm.solvers import configurations, registry
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator

PROBE = parse_key("3-6-6-3x3-5-6-6-1-1x1-1x1-1x1-0-NCHW-FP32-F")
PROBE_TARGETS = ("gfx942", "sm_90", "cpu")


class Check(BaseModel):
    name: str
    ok: bool
    detail: str


class Checkup(BaseModel):
    checks: list[Check]


def examine(db: Location) -> Iterator[Check]:
    """Really use each part. A failure of any kind is a finding, and the other checks still run."""
    yield _check("database", partial(_database, db))
    yield _check("solvers", lambda: f"{len(registry())} registered")
    for target in (TARGETS[arch] for arch in PROBE_TARGETS):
        yield _check(f"{target.platform} compiler", partial(_compiler, target))
    try:
        names = backends.device_names()
    except RefusedError as error:
        yield Check(name="devices", ok=False, detail=str(error))
        return
    yield from map(check_device, names)
    if not os.environ.get("FINFARM_DEVICE"):
        yield from (Check(name="not used", ok=True, detail=why) for why in backends.survey().passed_over)


def check_device(name: str) -> Check:
    """Verify a kernel that is known to be right, in a new process."""
    return _check(f"device {name}", partial(_device, name))


def _check(name: str, test: Callable[[], str]) -> Check:
    try:
        return Check(name=name, ok=True, detail=test())
    except Exception as error:
        return Check(name=name, ok=False, detail=str(error) or type(error).__name__)


def _database(db: Location) -> str:
    with Store(db) as store, store.write():
        return f"{store}: {sum(campaign.tunings for campaign in store.campaigns.all())} tuned problems"


def _plan(target: Target) -> Plan:
    solver = usable(PROBE, target)[0]
    return solver.plan(PROBE, target, configurations(solver, PROBE, target)[0])


def _compiler(target: Target) -> str:
    """Past the cache, which would hide a compiler that has stopped working."""
    code = backends.compile_source(source(_plan(target).builds[0], target), target)
    return f"{code.toolchain} built a kernel for {code.arch}"


def _device(name: str) -> str:
    with CompilePool() as pool, Evaluator(name) as evaluator:
        info, target = evaluator.info, evaluator.info.target
        if failure := evaluator.verify(PROBE, _plan(target), pool.compile(_plan(target), target)):
            raise RefusedError(f"{info.name}: a test kernel got {failure.verdict}: {failure.evidence}")
        return (
            f"{info.name} ({target.id}, {target.num_cu} compute units, {info.memory / 2**30:.0f} GiB) "
            f"verified a kernel, and copies at {evaluator.bandwidth / 1e9:.0f} GB/s"
        )
