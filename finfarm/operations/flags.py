"""The flags of a command in MIOpenDriver's style."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from finfarm.core import DType, RefusedError
from finfarm.core.errors import shown
from finfarm.core.registry import driver_commands
from finfarm.core.request import Request

RUN_FLAGS = "i,iter V,verify t,time w,wall ~,gpubuffer_check &,tuning_policy J,use_hip_graph"
"""Those that steer only the driver's own run, in any of its commands. They are entries for `Flags.of`."""


@dataclass(frozen=True)
class Flags:
    """A command's flags: the field that each spelling sets, and the defaults."""

    names: Mapping[str, str]
    defaults: Mapping[str, str]

    @staticmethod
    def of(table: str) -> "Flags":
        """Each entry of the table is `spelling,…,field` with an optional `=default`."""
        names: dict[str, str] = {}
        defaults: dict[str, str] = {}
        for entry in table.split():
            spellings, _, default = entry.partition("=")
            field = spellings.split(",")[-1]
            names |= {f"-{name}" if len(name) == 1 else f"--{name}": field for name in spellings.split(",")}
            defaults |= {field: default} if default else {}
        return Flags(names, defaults)

    def read(self, words: Sequence[str]) -> dict[str, str]:
        """Every flag takes a value, and the last repeat wins."""
        given = {}
        rest = iter(words)
        for word in rest:
            flag, joined, value = word.partition("=")
            name = self.names.get(flag.lower() if flag.startswith("--") else flag)
            if name is None:
                cause = "unknown flag" if flag.startswith("-") else "expected a flag, not"
                raise RefusedError(f"{cause} {shown(flag)}")
            value = value if joined else next(rest, "")
            if not value or value in self.names:
                raise RefusedError(f"{flag} has no value")
            named = value.isalnum() and not value.isdigit()
            if named and value not in (commands := driver_commands()) and value.endswith(commands):
                raise RefusedError(
                    f"two commands run together at {shown(value)}: the line ends were lost, as by `curl -d`"
                )
            given[name] = value
        return given


def with_cut_off_note(requests: list[Request], given: Mapping[str, str], last: str | None) -> list[Request]:
    """`last` is a flag that the logger always prints near the end of the command, if the logger printed it."""
    if given and (last is None or last in given):
        return requests
    return [request.noting("the command looks cut off; defaults fill the rest") for request in requests]


def spell(commands: Mapping[str, DType], dtype: DType, flags: Mapping[str, object]) -> str:
    name = next(name for name, its_dtype in commands.items() if its_dtype is dtype)
    return " ".join(["MIOpenDriver", name, *(f"{flag} {value}" for flag, value in flags.items())])
