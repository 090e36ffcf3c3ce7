"""The arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option


def _known_arch(name: str | None) -> str | None:
    """A bad one is refused before a long log is read, and even if nothing would use it."""
    if name is not None:
        from finfarm.core import Target

        Target.parse(name)
    return name


def _possible_num_cu(number: int | None) -> int | None:
    from finfarm.core.target import check_num_cu

    check_num_cu(number)
    return number


_INPUTS = Argument(
    metavar="INPUT",
    help="A file (Fin JSON, driver commands or a log), - for standard input, or a driver command in quotes.",
    show_default=False,
)

Inputs = Annotated[list[str], _INPUTS]
OptionalInputs = Annotated[list[str] | None, _INPUTS]
Db = Annotated[
    str | None,
    Option(
        "--db",
        metavar="PATH|URL",
        help="The database. By default FINFARM_DB, else SQLite in your data folder.",
    ),
]
Arch = Annotated[
    str | None,
    Option(
        "--arch",
        metavar="ARCH",
        callback=_known_arch,
        help="Such as gfx942 or sm_90. By default the local device's.",
    ),
]
NumCu = Annotated[
    int | None,
    Option("--num-cu", metavar="N", callback=_possible_num_cu, help="The number of compute units."),
]
Solvers = Annotated[
    list[str] | None, Option("--solver", metavar="NAME", help="Use only this solver. May be repeated.")
]
Dynamic = Annotated[
    bool, Option("--dynamic", help="Only kernels that take the batch and the image's sizes at run time.")
]
Server = Annotated[
    str | None,
    Option("--server", metavar="URL", help="By default FINFARM_SERVER, else http://127.0.0.1:8000."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Strict = Annotated[bool, Option("--strict", help="Refuse any problem that could only be read with a note.")]
