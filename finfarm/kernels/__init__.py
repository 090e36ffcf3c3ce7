"""What kernels share, and how a build becomes one self-contained text."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, lru_cache
from hashlib import sha256
from importlib.resources import files

from finfarm.core import Target
from finfarm.core.plan import Build, Launch, Plan
from finfarm.core.target import Platform
from finfarm.kernels import library

_INCLUDE = re.compile(r'\s*#\s*include\s*(?:"(?P<quoted>.+?)"|<(?P<system>.+?)>)')
_ENTRY_POINT = re.compile(
    r"""//.* | /\*[\s\S]*?\*/ | \#.* | \btemplate\s*<[^;{]*
    | (?P<entry> (?: \b(?:static|void|__launch_bounds__\s*\([^;{]*?\)) \s* )* \b__global__\b )""",
    re.VERBOSE,
)
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//.*|/\*[\s\S]*?\*/|^#line .*', re.MULTILINE)


def source(build: Build, target: Target) -> str:
    """The target's macros and prelude, the library headers that the kernel uses, the build's macros, the kernel."""
    macros = '#line 1 "macros"\n' + _macros(build.defines)
    return _prelude(target) + _library(build, target) + macros + _kernel(build, target)


def fingerprint(plan: Plan, target: Target) -> str:
    """A hash of a plan and of the code that it compiles. A stored result with another one is stale.

    Comments, indentation and the names of files do not count.
    """
    prelude = _code_hash(_prelude(target))

    def by_content(build: Build) -> Build:
        code = _code_hash(_library(build, target)) + _code_hash(_kernel(build, target))
        return Build(prelude + code, build.defines)

    steps = tuple(
        replace(step, build=by_content(step.build)) if isinstance(step, Launch) else step
        for step in plan.steps
    )
    return sha256(repr(replace(plan, steps=steps)).encode()).hexdigest()[:32]


@lru_cache(maxsize=1024)
def _code_hash(text: str) -> str:
    lines = _without_comments(text).splitlines()
    return sha256("\n".join(filter(None, map(str.strip, lines))).encode()).hexdigest()


def _without_comments(text: str) -> str:
    return _STRING_OR_COMMENT.sub(lambda match: match[1] or " ", text)


def _library(build: Build, target: Target) -> str:
    values = " ".join([value for _, value in build.defines if isinstance(value, str)])
    return _library_for(_kernel(build, target), library.names_in(values), target.platform)


@lru_cache(maxsize=1024)
def _library_for(kernel: str, in_macros: frozenset[str], platform: Platform) -> str:
    """Where the kernel defines one of the library's names, the library's version is renamed."""
    headers, own = library.needs(_without_comments(kernel), in_macros, platform)
    if not headers:
        return ""
    return "".join(
        [
            *(f"#define {name} finfarm_{name}\n" for name in own),
            *(_expand(__name__, header, platform) for header in headers),
            *(f"#undef {name}\n" for name in own),
        ]
    )


def _kernel(build: Build, target: Target) -> str:
    return _expand(build.package, build.file, target.platform, build.source and _unmangled(build.source))


@lru_cache
def _unmangled(source: str) -> str:
    """With `extern "C"` on every kernel that is not a template, so that each is found by its plain name."""
    return _ENTRY_POINT.sub(
        lambda match: f'extern "C" {match["entry"].replace("static", "")}' if match["entry"] else match[0],
        source,
    )


@lru_cache
def _prelude(target: Target) -> str:
    chip = [("WAVE", target.wave), *((f"HAS_{feature.upper()}", 1) for feature in sorted(target.features))]
    headers = (
        _expand(__name__, f"prelude/{name}.h", target.platform) for name in (target.platform, "common")
    )
    return "".join([_macros(chip), *headers])


def _macros(defines: Iterable[tuple[str, int | str]]) -> str:
    return "".join([f"#define {name} {value}\n" for name, value in defines])


@cache
def _expand(package: str, file: str, platform: str, text: str | None = None) -> str:
    """A file, or `text` in its place, with its includes, which are named from its package's root or this one's.

    PLATFORM in a name stands for amd, nvidia or cpu, so a kernel depends only on the headers that it uses.
    """
    if text is None:
        package = _home(package, file)
        text = files(package).joinpath(file).read_text(encoding="utf-8")
    lines = [f'#line 1 "{file}"']
    for number, line in enumerate(text.splitlines(), 1):
        include = _INCLUDE.match(line)
        name = include and (include["system"] or include["quoted"].replace("PLATFORM", platform))
        if include and name and include["quoted"] and files(_home(package, name)).joinpath(name).is_file():
            lines += _expand(package, name, platform), f'#line {number + 1} "{file}"'
        else:  # the compiler reports a file that is missing
            lines.append("" if name in library.REPLACED_HEADERS else line)
    return "\n".join(lines) + "\n"


def _home(package: str, file: str) -> str:
    return package if files(package).joinpath(file).is_file() else __name__
