"""Kernel sources, and how a build becomes one self-contained text."""

import re
from functools import cache
from hashlib import sha256
from importlib.resources import files

from finfarm.backends.plan import Build, Plan
from finfarm.problems import Target

_INCLUDE = re.compile(r'\s*#include "(.+)"')


def source(build: Build, target: Target) -> str:
    """The target's macros, its prelude, the build's macros and the kernel file, with includes pasted in."""
    chip = {"WAVE": target.wave, **{f"HAS_{feature.upper()}": 1 for feature in sorted(target.features)}}
    return "".join(
        [
            *(f"#define {name} {value}\n" for name, value in chip.items()),
            _expand(__name__, f"prelude/{target.platform}.h", target.platform),
            _expand(__name__, "prelude/common.h", target.platform),
            '#line 1 "macros"\n',
            *(f"#define {name} {value}\n" for name, value in build.defines),
            _expand(build.package, build.file, target.platform),
        ]
    )


def fingerprint(plan: Plan, target: Target) -> str:
    """A hash of a plan and of all the source it compiles. A stored result with another one is stale."""
    texts = [repr(plan), *(source(build, target) for build in plan.builds)]
    return sha256("\0".join(texts).encode()).hexdigest()[:32]


@cache
def _expand(package: str, file: str, platform: str) -> str:
    """A file with its includes, which are named from the root of its package or else of this one.

    PLATFORM in a name stands for amd, nvidia or cpu, so a kernel depends only on the headers that it uses.
    """
    path = files(package).joinpath(file)
    if not path.is_file() and package != __name__:
        return _expand(__name__, file, platform)
    lines = [f'#line 1 "{file}"']
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        if include := _INCLUDE.match(line):
            lines.append(_expand(package, include[1].replace("PLATFORM", platform), platform))
            lines.append(f'#line {number + 1} "{file}"')
        else:
            lines.append(line)
    return "\n".join(lines) + "\n"
