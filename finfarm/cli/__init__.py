"""The command line.

Each module in COMMANDS has a Typer `app`. So that `--help` is quick, it imports nothing at the top but Typer
and `options`, and the rest inside its commands. A RefusedError that leaves a command is an unusable request.
"""

import sys
from importlib import import_module

import typer

COMMANDS = [
    "find",
]

app = typer.Typer(
    help="Compile, verify, time and store the fastest kernels for convolution and batch norm.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name in COMMANDS:
    app.add_typer(import_module(f"{__name__}.{name}").app)


def main(arguments: list[str] | None = None) -> None:
    """Run a command, and exit with its status."""
    try:
        app(arguments, prog_name="finfarm")
    except ValueError as error:
        from finfarm.problems import RefusedError

        if not isinstance(error, RefusedError):
            raise
        print(f"finfarm: {error}", file=sys.stderr)
        sys.exit(2)
