"""`finfarm jobs`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from finfarm.cli.options import Json, Server

if TYPE_CHECKING:
    from finfarm.formats import Reading
    from finfarm.jobs.results import Compilation, Report
    from finfarm.service.models import JobSummary

app = typer.Typer()
commands = typer.Typer(rich_markup_mode=None)
app.add_typer(commands, name="jobs")

Id = Annotated[str, Argument(metavar="ID", show_default=False)]


@commands.callback(invoke_without_command=True)
def jobs(
    context: typer.Context,
    state: Annotated[
        str | None,
        Option("--state", metavar="STATE", help="queued, running, succeeded, failed or cancelled."),
    ] = None,
    limit: Annotated[int, Option(metavar="N", help="The newest so many.")] = 100,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """List a server's jobs; or show, cancel or prune them."""
    context.obj = (server, as_json)
    if context.invoked_subcommand:
        return
    from finfarm.cli.tables import table
    from finfarm.service.client.client import Client
    from finfarm.service.models import JobList

    with Client(server) as client:
        found = client.jobs(state=state, limit=limit)
    if as_json:
        print(JobList(jobs=found).model_dump_json(indent=2))
        return
    rows = (
        [job.id, f"{job.created_at.astimezone():%F %T}", _title(job), job.kind, job.priority, status(job)]
        for job in found
    )
    table(["id", "submitted", "input", "kind", ">priority", "state"], rows)


@commands.command()
def show(
    context: typer.Context,
    id: Id,
    wait: Annotated[bool, Option("--wait", help="Follow it until it ends.")] = False,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Show a job's state and results."""
    from finfarm.cli import report, tables
    from finfarm.formats.records import counted
    from finfarm.jobs.results import Report
    from finfarm.service.client.client import Client

    server, as_json = _shared(context, server, as_json)
    with Client(server) as client:
        for summary in client.events(id) if wait else ():
            say(summary)
        job = client.job(id)
    failed = report.FAILED if job.errors or job.state == "cancelled" else report.DONE
    if as_json:
        print(job.model_dump_json(indent=2))
        raise typer.Exit(failed)
    print(f"job {job.id}: {status(job)}")
    if job.skipped:
        report.note("skipped other operations", counted(job.skipped))
    if job.compilations:
        report.finish(Report(results=job.compilations, errors=job.errors), False, tables.compiled, failed)
    report.finish(Report(results=job.results, errors=job.errors), False, tables.found, failed)


@commands.command()
def cancel(context: typer.Context, id: Id, server: Server = None, as_json: Json = False) -> None:
    """Cancel a job. What it has measured stays."""
    from finfarm.service.client.client import Client

    server, as_json = _shared(context, server, as_json)
    with Client(server) as client:
        job = client.cancel(id)
    print(job.model_dump_json(indent=2) if as_json else f"job {job.id}: {status(job)}")


@commands.command()
def prune(
    context: typer.Context,
    older_than: Annotated[float, Option(metavar="DAYS", help="Keep what is newer.")] = 30,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Delete ended jobs, workers that have left, and unused code objects. Results stay."""
    from finfarm.service.client.client import Client

    server, as_json = _shared(context, server, as_json)
    with Client(server) as client:
        gone = client.prune(older_than_days=older_than)
    text = f"deleted {gone.jobs} jobs, {gone.workers} workers and {gone.code_objects} code objects"
    print(gone.model_dump_json(indent=2) if as_json else text)


def tune_remotely(
    server: str, reading: "Reading", arch: str | None, num_cu: int | None, as_json: bool, **options: Any
) -> NoReturn:
    """`finfarm tune --server`."""
    from finfarm.cli import report, tables
    from finfarm.service.client.client import Client
    from finfarm.service.client.remote import RemoteRun

    exit_status = report.DONE
    with Client(server) as client:
        tuning = RemoteRun.tuning(client, reading)
        try:
            tuning.run(arch, num_cu, say, **options)
        except KeyboardInterrupt:
            typer.echo("Interrupted, so the job is cancelled. What was measured is stored.", err=True)
            exit_status = report.INTERRUPTED
    report.finish(tuning.report, as_json, tables.tuned, exit_status)


def compile_remotely(
    server: str, reading: "Reading", arch: str | None, num_cu: int | None, out: Path | None, **options: Any
) -> "Report[Compilation]":
    """`finfarm compile --server`. The code objects are downloaded only if there is a folder for them."""
    from finfarm.core import Target
    from finfarm.jobs.compile import SUFFIXES
    from finfarm.service.client.client import Client
    from finfarm.service.client.remote import RemoteRun

    with Client(server) as client:
        compiling = RemoteRun.compiling(client, reading)
        compiling.run(arch, num_cu, say, compile_only=True, **options)
        if out is None:
            return compiling.report
        for result in compiling.report.results:
            suffix = SUFFIXES[Target.parse(result.device.arch).platform]
            for solver, code in ((each.solver, code) for each in result.kernels for code in each.objects):
                name = Path(f"{solver}-{code.arch}-{code.sha256[:16]}{suffix}").name  # stays inside `out`
                code.path = str(out / name)
                Path(code.path).write_bytes(client.code_object(code.sha256))
    return compiling.report


def status(job: "JobSummary") -> str:
    progress = job.progress
    text = f"{job.state}, {progress.succeeded + progress.failed}/{progress.total} done"
    return (
        text
        + (f", {progress.failed} failed" if progress.failed else "")
        + (f", {progress.refused} refused" if progress.refused else "")
        + (f": {job.waiting}" if job.waiting else "")
    )


def say(job: "JobSummary") -> None:
    typer.echo(f"job {job.id}: {status(job)}", err=True)


def _title(job: "JobSummary") -> str:
    return ": ".join(filter(None, [job.name, job.description]))


def _shared(context: typer.Context, server: str | None, as_json: bool) -> tuple[str | None, bool]:
    """These two options may stand before the subcommand or after it."""
    return server or context.obj[0], as_json or context.obj[1]
