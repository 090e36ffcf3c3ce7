"""The lines of MIOpen's text databases, `KEY=SOLVER:VALUE;SOLVER:VALUE…`, and the names of their files."""

import re
from math import inf
from typing import Literal, NamedTuple

from finfarm.core import TARGETS, RefusedError, Target
from finfarm.core.errors import shown
from finfarm.core.registry import is_key
from finfarm.core.target import MAX_CU

Kind = Literal["fdb", "perfdb"]

_ARCH = "gfx(?:1[0-9]{2}[0-9a-f]|[6-9][0-9][0-9a-f])|sm_(?:1[0-9]{2}|[2-9][0-9])|cpu"
_BASE = re.compile(
    f"(?<![a-z0-9])({_ARCH})(?:_xnack)?(?:_([0-9]{{1,4}})|([0-9a-f]{{2,4}}))?(?![a-z0-9])", re.IGNORECASE
)
_SOLVER = re.compile(r"\w[\w<>,. -]{0,199}", re.ASCII)
_PARAMS = re.compile("[ -:<-~]{1,4096}")  # printable, with no semicolon
_ALGORITHM = re.compile(
    "miopenConvolution(?:Fwd|BwdData|BwdWeights)Algo(?:GEMM|Direct|FFT|Winograd|ImplicitGEMM|StaticCompiledGEMM)"
    "|miopenBatchNorm(?:(?:ForwardTraining|BackwardProp)(?:Spatial|PerActivation)|alizationForwardInference)"
)
_TIMING = re.compile(rf"([0-9.eE+-]{{1,32}}|-?(?i:nan|inf)),([0-9]{{1,20}}),(?:{_ALGORITHM.pattern})")


class Chip(NamedTuple):
    """What a database is for. Unlike a Target, it may name an arch that finfarm cannot compile for."""

    arch: str
    num_cu: int

    def __str__(self) -> str:
        return f"{self.arch} with {self.num_cu} CUs"

    def file_name(self, kind: Kind) -> str:
        units = f"_{self.num_cu}" if self.num_cu <= 64 else f"{self.num_cu:x}"
        return f"{self.arch}{units}.{'HIP.fdb' if kind == 'fdb' else 'db'}.txt"


class Line(NamedTuple):
    """One key's values, by solver, as text. A find-db's value is TIME,WORKSPACE,ALGORITHM."""

    kind: Kind
    chip: Chip
    key: str
    values: dict[str, str]

    def __str__(self) -> str:
        return f"{self.key}={join_values(self.values)}"


class Timing(NamedTuple):
    time_ms: float
    workspace: int
    algorithm: str

    def __str__(self) -> str:
        return f"{self.time_ms!r},{self.workspace},{self.algorithm}"

    @staticmethod
    def of(value: str) -> "Timing":
        time_ms, workspace, algorithm = value.split(",")
        return Timing(float(time_ms), int(workspace), algorithm)


def join_values(values: dict[str, str]) -> str:
    return ";".join(map(":".join, values.items()))


def split_values(text: str) -> dict[str, str]:
    return dict(item.split(":", 1) for item in text.split(";"))


def arch_name(arch: str) -> str:
    """An arch without its modes. It must look like one, but need not be a target."""
    name = arch.strip().lower().partition(":")[0]
    return name if name not in TARGETS and re.fullmatch(_ARCH, name) else Target.parse(arch).arch


def named_chip(file: str) -> tuple[str | None, int | None]:
    """The arch and the compute units that a file's name gives, as in gfx906_60 or, in hex, gfx90a6e."""
    if not (match := _BASE.search(file)):
        return None, None
    return match[1].lower(), int(match[2]) if match[2] else int(match[3], 16) if match[3] else None


def chip_for(file: str, arch: str | None, num_cu: int | None) -> Chip:
    """What the caller says, else what the file's name says, else the arch's usual size."""
    named, units = named_chip(file)
    arch = named if arch is None else arch_name(arch)
    if arch is None:
        raise RefusedError("the file's name does not say which arch it is for; give the arch")
    if num_cu is None:
        num_cu = units if arch == named and units else TARGETS[arch].num_cu if arch in TARGETS else None
    if num_cu is None or not 1 <= num_cu <= MAX_CU:
        raise RefusedError(f"give the number of compute units of this {arch}, from 1 to {MAX_CU}")
    return Chip(arch, num_cu)


def kind_of(sample: str) -> Kind:
    """Only a find-db names algorithms."""
    return "fdb" if "miopenConvolution" in sample or "miopenBatchNorm" in sample else "perfdb"


def parse_line(text: str, kind: Kind, chip: Chip) -> tuple[Line, list[str]]:
    """The line with its good values, and what is wrong with the others. A bad key raises RefusedError."""
    key, equals, items = text.partition("=")
    if not equals or not key:
        raise RefusedError("the line has no key" if ":" in text else "the line is not KEY=VALUES")
    line, causes = Line(kind, chip, checked_key(key.strip()), {}), []
    for item in items.split(";"):
        if item.strip():
            solver, _, value = item.partition(":")
            try:
                add_value(line, solver.strip(), value.strip())
            except RefusedError as error:
                causes.append(str(error))
    return line, causes if causes or line.values else ["the key has no values"]


def checked_key(key: str) -> str:
    if not is_key(key):
        raise RefusedError(f"malformed key {shown(key)}")
    return key


def add_value(line: Line, solver: str, value: str) -> None:
    """Add a solver's value to a line, or raise RefusedError."""
    if line.kind == "fdb" and solver.startswith("miopen"):  # the old form, ALGORITHM:SOLVER,TIME,WORKSPACE,…
        algorithm, parts = solver, value.split(",")
        if len(parts) < 4:
            raise RefusedError(f"the entry for {shown(algorithm)} is cut off or malformed")
        solver, value = parts[0], f"{parts[1]},{parts[2]},{algorithm}"
    if not _SOLVER.fullmatch(solver):
        raise RefusedError(f"malformed solver name {shown(solver)}")
    if line.kind == "fdb":
        time_ms = _time(solver, value)
        if solver in line.values and Timing.of(line.values[solver]).time_ms <= time_ms:
            return
    elif not _PARAMS.fullmatch(value):
        raise RefusedError(f"the parameters of {solver} are missing, malformed or over 4096 characters")
    line.values[solver] = value


def _time(solver: str, value: str) -> float:
    match = _TIMING.fullmatch(value)
    try:
        time_ms = float(match[1] if match else "")
    except ValueError:
        raise RefusedError(f"the entry for {solver} is cut off or malformed: {shown(value)}") from None
    if not 0 < time_ms < inf:
        raise RefusedError(f"{solver} has a time of {time_ms:g}")
    return time_ms
