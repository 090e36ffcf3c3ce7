"""The bundle's file: a zip of manifest.json, its SHA-256, and each code object under its own SHA-256."""

import json
import warnings
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile, ZipInfo

from pydantic import TypeAdapter, ValidationError

from finfarm.backends.base import DeviceInfo
from finfarm.core import RefusedError
from finfarm.core.plan import Plan
from finfarm.core.signature import Signature
from finfarm.runtime.formula import Formula

VERSION = 2
MAX_BYTES = 2**30  # unpacked
MANIFEST, CHECKSUM = "manifest.json", "manifest.sha256"


@dataclass(frozen=True)
class Winner:
    """A problem's fastest verified kernel, or with no time its predicted one."""

    problem: Signature
    solver: str
    params: dict[str, int]
    time_ms: float | None
    vendor_is_faster: bool
    plan: Plan
    objects: tuple[str, ...]  # the SHA-256 of each of the plan's builds
    vendor_ms: float | None = None  # the baseline's time, if it has one
    formula: Formula | None = None  # of a dynamic kernel: its plan for other sizes
    fingerprint: str | None = None  # of a dynamic kernel: whether the installed solver still makes it
    tuned_as: str | None = None  # the key that it was verified on, if `plan` is for another size

    @property
    def verified(self) -> bool:
        return self.time_ms is not None


@dataclass(frozen=True)
class Manifest:
    version: int
    arch: str
    num_cu: int
    model: str
    winners: tuple[Winner, ...]
    dynamic: tuple[Winner, ...] = ()  # each dynamic solver's kernel, a problem's fastest first


_MANIFEST = TypeAdapter(Manifest)


@dataclass(frozen=True)
class Contents:
    manifest: Manifest
    binaries: Mapping[str, bytes] = field(repr=False)

    def code_of(self, winner: Winner) -> list[bytes]:
        return [self.binaries[digest] for digest in winner.objects]

    def admit(self, device: DeviceInfo, winner: Winner | None = None) -> None:
        """Refuse a device that the bundle, or this one of its kernels, cannot run on."""
        made, here = self.manifest, device.target
        if made.arch != here.arch:
            raise RefusedError(
                f"this bundle is for {made.arch}, and this device is {here.arch} ({device.name})"
            )
        if winner and here.num_cu < made.num_cu and any(step.cooperative for step in winner.plan.launches):
            raise RefusedError(
                f"the kernel for {winner.problem.key} needs all {made.num_cu} compute units of "
                f"{made.model} at once, and {device.name} has {here.num_cu}"
            )
        if winner and not (winner.verified or winner.tuned_as):
            warnings.warn(
                f"the kernel for {winner.problem.key} is predicted and unverified: "
                "`finfarm qualify BUNDLE` checks it on this device",
                stacklevel=3,
            )

    def pack(self) -> bytes:
        """The same contents always give the same bytes."""
        manifest = _MANIFEST.dump_json(self.manifest)
        members = {MANIFEST: manifest, CHECKSUM: sha256(manifest).hexdigest().encode()}
        members |= {f"objects/{digest}": binary for digest, binary in sorted(self.binaries.items())}
        with ZipFile(file := BytesIO(), "w") as archive:
            for name, data in members.items():
                archive.writestr(ZipInfo(name), data, ZIP_DEFLATED)
        return file.getvalue()

    @staticmethod
    def read(path: Path) -> "Contents":
        """Reads the whole file and checks every hash. Writes nothing."""
        try:
            with ZipFile(path) as archive:
                return _unpack(archive)
        except OSError as error:
            raise RefusedError(f"cannot read the bundle {path}: {error.strerror or error}") from None
        except RefusedError as error:
            raise RefusedError(f"{path}: {error}") from None
        except (BadZipFile, zlib.error, EOFError, LookupError, ValueError, TypeError, RuntimeError) as error:
            cause = "its manifest is malformed" if isinstance(error, ValidationError) else error
            raise RefusedError(f"{path} is damaged, or is not a finfarm bundle: {cause}") from None


def _unpack(archive: ZipFile) -> Contents:
    def checked(name: str, digest: str) -> bytes:
        with archive.open(name) as member:
            data = member.read(archive.getinfo(name).file_size)
        if sha256(data).hexdigest() != digest:
            raise RefusedError(f"{name} is damaged: it does not match its hash")
        return data

    if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
        raise RefusedError(f"a bundle may unpack to at most {MAX_BYTES >> 20} MiB")
    with archive.open(CHECKSUM) as checksum:
        text = checked(MANIFEST, checksum.read(64).decode())
    document = json.loads(text)
    if (version := document["version"]) not in range(1, VERSION + 1):
        raise RefusedError(
            f"this bundle has version {version}, and this finfarm reads up to {VERSION}: upgrade it"
        )
    for winner in (*document["winners"], *document.get("dynamic", ())):
        winner["problem"] = Signature.read(winner["problem"])
    manifest = _MANIFEST.validate_python(document)
    digests = {digest for winner in (*manifest.winners, *manifest.dynamic) for digest in winner.objects}
    return Contents(manifest, {digest: checked(f"objects/{digest}", digest) for digest in digests})
