"""Fin's kernel objects: code objects as five JSON fields, which is all that Tuna carries between machines."""

import bz2
from base64 import b64decode, b64encode
from dataclasses import dataclass
from hashlib import md5, sha256
from typing import NamedTuple
from urllib.parse import parse_qsl

from finfarm.core import RefusedError, Target
from finfarm.core.errors import shown
from finfarm.core.plan import Build
from finfarm.formats.records import Json
from finfarm.kernels import source
from finfarm.operations.fields import Fields

MAX_OBJECT = 64 * 2**20


class Label(NamedTuple):
    """What an object was built from. It travels in `kernel_file`, after the file's name."""

    arch: str
    source: str  # a hash of the complete source
    params: str | None = None  # set where the object is for one configuration alone

    @staticmethod
    def of(build: Build, target: Target, params: str | None = None) -> "Label":
        return Label(target.arch, sha256(source(build, target).encode()).hexdigest()[:16], params)


def pack(build: Build, label: Label, binary: bytes) -> Json:
    query = "&".join(f"{name}={value}" for name, value in label._asdict().items() if value is not None)
    return {
        "kernel_file": f"{build.file}?{query}",
        "comp_options": " ".join(f"-D{name}={value}" for name, value in build.defines),
        "blob": b64encode(bz2.compress(binary)).decode(),
        "md5_sum": md5(binary, usedforsecurity=False).hexdigest(),
        "uncompressed_size": len(binary),
    }


@dataclass(frozen=True)
class KernelObject:
    """An object that a job brings. Nothing is decompressed until `binary` is called."""

    fields: Fields

    @staticmethod
    def of(item: Json) -> "list[KernelObject]":
        objects = item.get("kernel_objects") or []
        if not isinstance(objects, list) or not all(isinstance(each, dict) for each in objects):
            raise RefusedError("kernel_objects must be a list of JSON objects")
        return [KernelObject(Fields(each, "kernel_objects: ")) for each in objects]

    def __str__(self) -> str:
        return f"the code object {shown(str(self.fields.get('kernel_file', '')).partition('?')[0])}"

    @property
    def label(self) -> Label | None:
        """None if finfarm did not write this object."""
        query = dict(parse_qsl(str(self.fields.get("kernel_file", ""))[:4000].partition("?")[2]))
        return (
            Label(query["arch"], query["source"], query.get("params"))
            if {"arch", "source"} <= {*query}
            else None
        )

    def binary(self) -> bytes:
        size = self.fields.number("uncompressed_size")
        if not 0 < size <= MAX_OBJECT:
            raise RefusedError(
                f"{self} has an uncompressed_size of {size}; the limit is {MAX_OBJECT >> 20} MiB"
            )
        blob, decompressor = str(self.fields.get("blob")), bz2.BZ2Decompressor()
        try:
            binary = decompressor.decompress(b64decode(blob), size + 1)
        except (ValueError, OSError):
            raise RefusedError(f"{self} is damaged: its blob is not base64 of bzip2") from None
        if len(binary) != size or not decompressor.eof:
            raise RefusedError(f"{self} is damaged: its blob does not hold uncompressed_size ({size}) bytes")
        if md5(binary, usedforsecurity=False).hexdigest() != str(self.fields.get("md5_sum")).strip().lower():
            raise RefusedError(f"{self} is damaged: its MD5 is not its md5_sum")
        return binary
