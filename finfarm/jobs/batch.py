"""Working through a list of requests, where one that is refused does not stop the others."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from finfarm.backends import default_device, open_device
from finfarm.core import RefusedError, Target
from finfarm.formats import Reading, Request
from finfarm.jobs.results import E, Error, Report


def each(reading: Reading, work: Callable[[Request], E], report: Report[E] | None = None) -> Report[E]:
    """Do the work for each request. A `report` that is passed in keeps what was done before an interrupt."""
    report = report or Report()
    report.errors += Error.of(reading.errors)
    for request in reading.requests:
        try:
            report.results.append(work(request))
            failure = report.results[-1].failure()
        except RefusedError as error:
            failure = str(error)
        if failure:
            report.errors.append(Error(where=request.where, message=failure))
    return report


def aim(requests: Iterable[Request], arch: str | None, num_cu: int | None) -> list[Request]:
    """Give `arch` and `num_cu` to the requests that have no target of their own. The others must agree.

    With neither, those requests stay without one, which means the local device. The local device's arch
    alone means its number of compute units.
    """
    if arch is None and num_cu is None:
        return list(requests)
    if arch is not None:
        Target.parse(arch, num_cu)  # a bad one is refused even if no request would use it
    aimed = []
    for request in requests:
        own = request.target
        given = Target.parse(arch if arch is not None else (own or open_device().info.target).id, num_cu)
        if own and (own.arch != given.arch or num_cu not in (None, own.num_cu)):
            raise RefusedError(
                f"{request.where} is for {own.arch} with {own.num_cu} compute units, but the request says "
                + (f"{given.arch} with {num_cu}" if num_cu else given.arch)
            )
        aimed.append(replace(request, target=own or (given if num_cu else _sized_as_here(given))))
    return aimed


def target_of(request: Request) -> Target:
    return request.target or open_device().info.target


def _sized_as_here(target: Target) -> Target:
    with suppress(RefusedError):  # naming an arch needs no usable device
        may_be_here = default_device().startswith(target.platform)  # or a GPU is opened for nothing
        if may_be_here and (here := open_device().info.target).arch == target.arch:
            return replace(target, num_cu=here.num_cu)
    return target
