"""`finfarm serve` and `finfarm worker`."""

from enum import StrEnum
from typing import Annotated

import typer
from typer import Option

from finfarm.cli.options import Db

app = typer.Typer()


class Role(StrEnum):
    ALL = "all"
    COMPILE = "compile"
    EVALUATE = "evaluate"


@app.command()
def serve(
    port: Annotated[int, Option(min=0, max=65535, metavar="P", help="0 takes any free port.")] = 8000,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Beyond loopback, FINFARM_TOKEN must be set.")
    ] = "127.0.0.1",
    no_worker: Annotated[bool, Option("--no-worker", help="Only the API; workers run elsewhere.")] = False,
    db: Db = None,
) -> None:
    """Run the REST service and its dashboard.

    It starts workers on this machine's CPU and GPUs.
    """
    from finfarm.service.server import serve
    from finfarm.service.worker.supervisor import worker_devices

    serve(db, host, port, [] if no_worker else worker_devices(Role.ALL))


@app.command()
def worker(
    role: Annotated[Role, Option(help="Compile for any arch, evaluate on devices, or both.")] = Role.ALL,
    device: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Such as amd:0, nvidia:1 or cpu. May be repeated. By default every GPU."),
    ] = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="Unique in the farm. By default the host's name.")
    ] = None,
    check: Annotated[
        bool, Option("--check", help="Start nothing; exit 0 if this host has workers, none lost or broken.")
    ] = False,
    db: Db = None,
) -> None:
    """Join a farm through its database.

    SIGTERM or Ctrl-C drains; a second one hands the tasks back.
    """
    from finfarm.service.worker.supervisor import health_fault, work, worker_devices

    if check:
        fault = health_fault(db)
        typer.echo(fault or "this host's workers are healthy", err=True)
        raise typer.Exit(1 if fault else 0)
    if not work(db, name, worker_devices(role, device or ())):
        raise typer.Exit(2)
