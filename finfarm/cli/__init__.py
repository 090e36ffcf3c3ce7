"""The command line.

Each module in MODULES has a Typer `app`. So that `--help` is quick, it imports nothing at the top but Typer
and `options`, and the rest inside its commands.
A RefusedError that leaves a command makes the request unusable.
"""

import sys
from importlib import import_module
from io import TextIOWrapper
from typing import Annotated

import typer

from finfarm import __version__
from finfarm.cli.quoting import Commands

MODULES = (
    *("tune", "find", "problems", "solvers", "compile", "fin", "imports", "export", "campaigns", "diff"),
    *("service", "jobs", "doctor", "qualify", "exec"),
)

app = typer.Typer(
    cls=Commands,
    help="Compile, verify, time and store the fastest kernels for convolutions and norms.",
    epilog='For example: finfarm tune "conv -n 2 -c 8 -H 14 -W 14 -k 8 -F 1"',
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name in MODULES:
    app.add_typer(import_module(f"{__name__}.{name}").app)


@app.callback(invoke_without_command=True)
def _version(wanted: Annotated[bool, typer.Option("--version", help="Show the version.")] = False) -> None:
    if wanted:
        print(f"finfarm {__version__}")
        raise typer.Exit


def main(arguments: list[str] | None = None) -> None:
    """Run a command, and exit with its status."""
    if isinstance(sys.stdout, TextIOWrapper):  # JSON is UTF-8, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app(arguments, prog_name="finfarm")
    except Exception as error:
        from finfarm.cli.report import exit_on_error

        exit_on_error(error, as_json="--json" in (sys.argv if arguments is None else arguments))
