"""Kernel sources, and how a build becomes one self-contained text."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from hashlib import sha256
from importlib.resources import files

from finfarm.backends.plan import Build, Plan
from finfarm.problems import Target

_INCLUDE = re.compile(r'\s*#include "(.+)"')


def source(build: Build, target: Target) -> str:
    """The target's macros, its prelude, the build's macros and the kernel file, with includes pasted in."""
    return b"".join(_parts(build, target)).decode()


def fingerprint(plan: Plan, target: Target) -> str:
    """A hash of a plan and of all the source it compiles. A stored result with another one is stale."""
    digest = sha256(repr(plan).encode())
    for build in plan.builds:
        for part in (b"\0", *_parts(build, target)):
            digest.update(part)
    return digest.hexdigest()[:32]


def _parts(build: Build, target: Target) -> tuple[bytes, ...]:
    return (
        _prelude(target),
        _macros(build.defines),
        _expand(build.package, build.file, target.platform),
    )


@lru_cache
def _prelude(target: Target) -> bytes:
    chip = [("WAVE", target.wave), *((f"HAS_{feature.upper()}", 1) for feature in sorted(target.features))]
    headers = (
        _expand(__name__, f"prelude/{name}.h", target.platform) for name in (target.platform, "common")
    )
    return b"".join([_macros(chip), *headers, b'#line 1 "macros"\n'])


def _macros(defines: Iterable[tuple[str, int | str]]) -> bytes:
    return "".join([f"#define {name} {value}\n" for name, value in defines]).encode()


@cache
def _expand(package: str, file: str, platform: str) -> bytes:
    """A file with its includes, which are named from the root of its package or else of this one.

    PLATFORM in a name stands for amd, nvidia or cpu, so a kernel depends only on the headers that it uses.
    """
    path = files(package).joinpath(file)
    if not path.is_file() and package != __name__:
        return _expand(__name__, file, platform)
    lines = [f'#line 1 "{file}"']
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        if include := _INCLUDE.match(line):
            lines.append(_expand(package, include[1].replace("PLATFORM", platform), platform).decode())
            lines.append(f'#line {number + 1} "{file}"')
        else:
            lines.append(line)
    return ("\n".join(lines) + "\n").encode()
