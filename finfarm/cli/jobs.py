"""`finfarm jobs`."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from finfarm.cli.options import Json, Server

if TYPE_CHECKING:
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
    from finfarm.cli.remote import status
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
    from finfarm.cli.remote import print_status, status
    from finfarm.formats.records import counted
    from finfarm.jobs.results import Report
    from finfarm.service.client.client import Client

    server, as_json = _shared(context, server, as_json)
    with Client(server) as client:
        for summary in client.events(id) if wait else ():
            print_status(summary)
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
    from finfarm.cli.remote import status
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
    """Delete old jobs and workers, but keep the results.

    It deletes ended jobs, workers that have left, and unused code objects.
    """
    from finfarm.service.client.client import Client

    server, as_json = _shared(context, server, as_json)
    with Client(server) as client:
        gone = client.prune(older_than_days=older_than)
    text = f"deleted {gone.jobs} jobs, {gone.workers} workers and {gone.code_objects} code objects"
    print(gone.model_dump_json(indent=2) if as_json else text)


def _title(job: "JobSummary") -> str:
    return ": ".join(filter(None, [job.name, job.description]))


def _shared(context: typer.Context, server: str | None, as_json: bool) -> tuple[str | None, bool]:
    """These two options may stand before the subcommand or after it."""
    return server or context.obj[0], as_json or context.obj[1]
