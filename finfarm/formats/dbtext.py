"""The lines of MIOpen's text databases, `KEY=SOLVER:VALUE;SOLVER:VALUE…`."""

import re
from math import inf
from typing import NamedTuple

from finfarm.core import RefusedError
from finfarm.core.errors import shown
from finfarm.core.registry import is_key
from finfarm.formats.chips import Chip, Kind
from finfarm.formats.text import wrong_encoding

_SOLVER = re.compile(r"\w[\w<>,. -]{0,199}", re.ASCII)
_PARAMS = re.compile("[ -:<-~]{1,4096}")  # printable, with no semicolon
_ALGORITHM = re.compile(
    "miopenConvolution(?:Fwd|BwdData|BwdWeights)Algo(?:GEMM|Direct|FFT|Winograd|ImplicitGEMM|StaticCompiledGEMM)"
    "|miopenBatchNorm(?:(?:ForwardTraining|BackwardProp)(?:Spatial|PerActivation)|alizationForwardInference)"
    "|finfarmAlgo(?:Direct|Winograd|ImplicitGEMM)"
)
_TIMING = re.compile(rf"([0-9.eE+-]{{1,32}}|-?(?i:nan|inf)),([0-9]{{1,20}}),(?:{_ALGORITHM.pattern})")


class BadEntryError(RefusedError):
    """`kind` is the cause without the particulars, so that a report can count the entries that share it."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def kind_of_fault(error: RefusedError) -> str:
    return error.kind if isinstance(error, BadEntryError) else re.sub(r"['\"\d].*", "", str(error))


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


def kind_of(sample: str) -> Kind:
    """Only a find-db names algorithms."""
    return "fdb" if re.search("miopenConvolution|miopenBatchNorm|finfarmAlgo", sample) else "perfdb"


def parse_line(text: str, kind: Kind, chip: Chip) -> tuple[Line, list[RefusedError]]:
    """The line with its good values, and what is wrong with the others. A bad key raises RefusedError."""
    if cause := wrong_encoding(text):
        raise RefusedError(cause)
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
                causes.append(error)
    return line, causes if causes or line.values else [RefusedError("the key has no values")]


def checked_key(key: str) -> str:
    if not is_key(key):
        raise RefusedError(f"malformed key {shown(key)}")
    return key


def add_value(line: Line, solver: str, value: str) -> None:
    """Add a solver's value to a line, or raise RefusedError."""
    if line.kind == "fdb" and solver.startswith("miopen"):  # the old form, ALGORITHM:SOLVER,TIME,WORKSPACE,…
        algorithm, parts = solver, value.split(",")
        if len(parts) < 4:
            raise BadEntryError("cut off", f"the entry for {shown(algorithm)} is cut off or malformed")
        solver, value = parts[0], f"{parts[1]},{parts[2]},{algorithm}"
    if not _SOLVER.fullmatch(solver):
        raise RefusedError(f"malformed solver name {shown(solver)}")
    if line.kind == "fdb":
        time_ms = _time(solver, value)
        if solver in line.values and Timing.of(line.values[solver]).time_ms <= time_ms:
            return
    elif not _PARAMS.fullmatch(value):
        raise BadEntryError(
            "parameters", f"the parameters of {solver} are missing, malformed or over 4096 characters"
        )
    line.values[solver] = value


def _time(solver: str, value: str) -> float:
    match = _TIMING.fullmatch(value)
    try:
        time_ms = float(match[1] if match else "")
    except ValueError:
        raise BadEntryError(
            "cut off", f"the entry for {solver} is cut off or malformed: {shown(value)}"
        ) from None
    if not 0 < time_ms < inf:
        raise BadEntryError("time", f"{solver} has a time of {time_ms:g}")
    return time_ms
