"""Running `tune` and `compile` on a server, and showing a job's progress."""

from pathlib import Path
from typing import Any, NoReturn

import typer

from finfarm.cli import report, tables
from finfarm.core import Target
from finfarm.formats import Reading
from finfarm.jobs.results import Compilation, Report
from finfarm.service.client.client import Client
from finfarm.service.client.remote import RemoteRun
from finfarm.service.models import JobSummary


def tune_remotely(
    server: str, reading: Reading, arch: str | None, num_cu: int | None, as_json: bool, **options: Any
) -> NoReturn:
    """`finfarm tune --server`."""
    exit_status = report.DONE
    with Client(server) as client:
        tuning = RemoteRun.tuning(client, reading)
        try:
            tuning.run(arch, num_cu, print_status, **options)
        except KeyboardInterrupt:
            typer.echo("Interrupted, so the job is cancelled. What was measured is stored.", err=True)
            exit_status = report.INTERRUPTED
    report.finish(tuning.report, as_json, tables.tuned, exit_status)


def compile_remotely(
    server: str, reading: Reading, arch: str | None, num_cu: int | None, out: Path | None, **options: Any
) -> Report[Compilation]:
    """`finfarm compile --server`. The code objects are downloaded only if there is a folder for them."""
    from finfarm.jobs.compile import SUFFIXES  # slow to load

    with Client(server) as client:
        compiling = RemoteRun.compiling(client, reading)
        compiling.run(arch, num_cu, print_status, compile_only=True, **options)
        if out is None:
            return compiling.report
        for result in compiling.report.results:
            suffix = SUFFIXES[Target.parse(result.device.arch).platform]
            for solver, code in ((each.solver, code) for each in result.kernels for code in each.objects):
                name = Path(f"{solver}-{code.arch}-{code.sha256[:16]}{suffix}").name  # stays inside `out`
                code.path = str(out / name)
                Path(code.path).write_bytes(client.code_object(code.sha256))
    return compiling.report


def status(job: JobSummary) -> str:
    progress = job.progress
    text = f"{job.state}, {progress.succeeded + progress.failed}/{progress.total} done"
    return (
        text
        + (f", {progress.failed} failed" if progress.failed else "")
        + (f", {progress.refused} refused" if progress.refused else "")
        + (f": {job.waiting}" if job.waiting else "")
    )


def print_status(job: JobSummary) -> None:
    typer.echo(f"job {job.id}: {status(job)}", err=True)
