"""Reading a command's INPUT."""

from collections.abc import Sequence
from dataclasses import replace

from finfarm.cli.report import NothingUsableError, note
from finfarm.formats import Fault, Reading, read_inputs
from finfarm.jobs.batch import aim


def read(
    inputs: Sequence[str], *, strict: bool = False, arch: str | None = None, num_cu: int | None = None
) -> Reading:
    reading = read_inputs(inputs)
    if reading.skipped:
        note(
            "skipped other operations",
            ", ".join(f"{number} {name}" for name, number in reading.skipped.items()),
        )
    if not reading.requests:
        raise NothingUsableError(reading.errors or [Fault("input", "it holds no convolution or batch norm")])
    noted = [request for request in reading.requests if strict and request.notes]
    return replace(
        reading,
        requests=aim((each for each in reading.requests if not (strict and each.notes)), arch, num_cu),
        errors=[*reading.errors, *(Fault(each.where, "; ".join(each.notes)) for each in noted)],
    )
