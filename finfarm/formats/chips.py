"""The chip that one of MIOpen's databases is for, and the names of its files."""

import re
from typing import Literal, NamedTuple

from finfarm.core import TARGETS, RefusedError, Target
from finfarm.core.target import MAX_CU

Kind = Literal["fdb", "perfdb"]

_ARCH = "gfx(?:1[0-9]{2}[0-9a-f]|[6-9][0-9][0-9a-f])|sm_(?:1[0-9]{2}|[2-9][0-9])|cpu"
_BASE = re.compile(
    f"(?<![a-z0-9])(?P<arch>{_ARCH})(?:_xnack)?"
    "(?:_(?P<decimal>[0-9]{1,4})|(?P<hex>[0-9a-f]{2,4}|(?<=gfx1[12]..)[0-9a-f]))?(?![a-z0-9])",
    re.IGNORECASE,
)
_USER_VERSION = re.compile(r"\.((?:HIP|OpenCL)\.\w{1,100})\.u(?:fdb|db)\.txt", re.ASCII)
_MOST_PAIRS = {  # of compute units, on the largest chip of each RDNA arch
    **{arch: target.num_cu for arch, target in TARGETS.items() if arch.startswith("gfx1")},
    **{"gfx1012": 12, "gfx1013": 20, "gfx1030": 40},  # larger than the usual one
}


class Chip(NamedTuple):
    """Unlike a Target, it may name an arch that finfarm cannot compile for. `num_cu` is HIP's count."""

    arch: str
    num_cu: int

    def __str__(self) -> str:
        return f"{self.arch} with {self.num_cu} CUs"

    @property
    def bases(self) -> list[str]:
        """How its files' names start: the older form, then any newer one."""
        units = f"_{self.num_cu}" if self.num_cu <= 64 else f"{self.num_cu:x}"
        return [self.arch + units, *[f"{self.arch}{2 * self.num_cu:x}"] * _hex_is_physical(self.arch)]

    def file_name(self, kind: Kind) -> str:
        return FileName(self.bases[0]).of_kind(kind)


class FileName(NamedTuple):
    """`version` is set for a user database, as in HIP.3_5_2_9d056e8e328."""

    base: str
    version: str = ""

    def of_kind(self, kind: Kind) -> str:
        if self.version:
            return f"{self.base}.{self.version}.{'ufdb' if kind == 'fdb' else 'udb'}.txt"
        return f"{self.base}.{'HIP.fdb' if kind == 'fdb' else 'db'}.txt"


def hip_count(arch: str, num_cu: int) -> int:
    """HIP counts RDNA's compute units in pairs; rocminfo, and so Tuna, counts each. A number that is too large
    for pairs is halved."""
    most = _MOST_PAIRS.get(arch, 0)
    return num_cu // 2 if most < num_cu <= 2 * most and num_cu % 2 == 0 else num_cu


def arch_name(arch: str) -> str:
    """An arch without its modes. It must look like one, but need not be a target."""
    name = arch.strip().lower().partition(":")[0]
    return name if name not in TARGETS and re.fullmatch(_ARCH, name) else Target.parse(arch).arch


def named_chip(file: str) -> tuple[str | None, int | None]:
    """The arch and the compute units that a file's name gives, as in gfx906_60 or, in hex, gfx90a6e."""
    if not (match := _BASE.search(file)):
        return None, None
    arch = match["arch"].lower()
    if match["hex"] and _hex_is_physical(arch):
        return arch, int(match["hex"], 16) // 2
    if match["hex"] or match["decimal"]:
        return arch, hip_count(arch, int(match["hex"], 16) if match["hex"] else int(match["decimal"]))
    return arch, None


def file_name(file: str) -> FileName | None:
    """The parts of a name that MIOpen gave, whatever was added in front of it or behind."""
    if not (match := _BASE.search(file)):
        return None
    version = _USER_VERSION.match(file, match.end())
    return FileName(match[0].lower(), version[1] if version else "")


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
    return Chip(arch, hip_count(arch, num_cu))


def _hex_is_physical(arch: str) -> bool:
    """MIOpen's newer names for these count each compute unit, always in hex. Its older ones count pairs."""
    return arch.startswith(("gfx11", "gfx12"))
