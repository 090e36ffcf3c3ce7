"""`finfarm exec`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from finfarm.cli.options import Db

app = typer.Typer()

STARTUP = Path(__file__).parent / "startup"


@app.command("exec", context_settings={"allow_interspersed_args": False})
def execute(
    command: Annotated[list[str], Argument(metavar="COMMAND", help="Such as: -- python app.py")],
    db: Db = None,
    bundle: Annotated[Path | None, Option(metavar="FILE", help="Take the winners from this bundle.")] = None,
    missed: Annotated[
        Path, Option(metavar="FILE", help="Add the problems that have no winner to this.")
    ] = Path("finfarm-missed.txt"),
    report: Annotated[
        bool, Option("--report", help="Each process prints whose kernels ran, as it ends.")
    ] = False,
    strict: Annotated[bool, Option("--strict", help="A problem that has no winner raises an error.")] = False,
) -> None:
    """Run an unchanged PyTorch program on the winners.

    Its child processes use them too.
    """
    import json
    import os
    import shlex
    import sys

    from finfarm.backends import default_device
    from finfarm.core import RefusedError

    if db is not None and bundle is not None:
        raise RefusedError("give a database or a bundle, not both")
    settings = {**_source(db, bundle), "missed": str(missed.resolve()), "report": report, "strict": strict}
    path = os.pathsep.join(filter(None, (str(STARTUP), os.environ.get("PYTHONPATH"))))
    try:
        with missed.open("ab") as file:
            earlier = file.tell()
    except OSError as error:
        raise RefusedError(
            f"cannot write {missed} ({error.strerror}): name another file with --missed"
        ) from None
    try:
        status = _run(command, {**os.environ, "PYTHONPATH": path, "FINFARM_EXEC": json.dumps(settings)})
    finally:
        text = missed.read_bytes() if missed.is_file() else b""
        if missed.is_file() and not text:
            missed.unlink()
    if count := len(set(text[earlier:].splitlines())):
        flags = ["--baseline"] * (default_device() != "cpu") + ["--db", db or ""] * bool(db)
        tune = shlex.join(["finfarm", "tune", *flags, str(missed)])
        problems = "1 problem" if count == 1 else f"{count} problems"
        print(f"finfarm: {problems} had no winner. For a faster next run: {tune}", file=sys.stderr)
    sys.exit(status)


def _source(db: str | None, bundle: Path | None) -> dict[str, str | None]:
    """Opened here, so that a fault is reported before the program starts, and named so that it may change folder."""
    if bundle is not None:
        from finfarm.runtime.bundle import Contents

        Contents.read(bundle)
        return {"db": None, "bundle": str(bundle.resolve())}
    from finfarm.db import Store
    from finfarm.db.connection import locate

    Store(url := locate(db)).close()
    return {"db": url.render_as_string(hide_password=False), "bundle": None}


def _run(command: list[str], environment: dict[str, str]) -> int:
    """The exit status, as a shell gives it."""
    import signal
    import subprocess

    from finfarm.core import RefusedError

    try:
        process = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise RefusedError(f"cannot run {command[0]}: {error.strerror}") from None
    # A terminal sends Ctrl-C to the program too, so it is not passed on.
    handlers = {signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN)}
    for number in (signal.SIGTERM, signal.SIGHUP):
        handlers[number] = signal.signal(number, lambda number, _: process.send_signal(number))
    try:
        status = process.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status
