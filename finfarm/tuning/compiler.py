"""Compile in a pool of child processes, behind a content-addressed cache."""

import json
import os
import threading
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import astuple
from hashlib import sha256
from pathlib import Path
from typing import Protocol, Self

from finfarm import backends, kernels
from finfarm.backends.base import CodeObject, CompileError, Resources
from finfarm.backends.child import Child, ChildDiedError, deadline
from finfarm.core import Target
from finfarm.core.plan import Build, Plan

DEADLINE_S = 300


class Cache(Protocol):
    def get(self, key: str) -> CodeObject | None: ...

    def put(self, key: str, code: CodeObject, /) -> None: ...


class FolderCache:
    """A file for each code object: a hash, a line of JSON, then the binary. It can be deleted at any time."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or backends.cache_folder() / "objects"

    def get(self, key: str) -> CodeObject | None:
        try:
            checksum, _, entry = (self.folder / key).read_bytes().partition(b"\n")
        except OSError:
            return None
        if checksum != _checksum(key, entry):
            return None
        header, _, binary = entry.partition(b"\n")
        arch, used, toolchain = json.loads(header)
        return CodeObject(binary, arch, tuple(Resources(*fields) for fields in used), toolchain)

    def put(self, key: str, code: CodeObject, /) -> None:
        header = json.dumps([code.arch, [astuple(k) for k in code.kernels], code.toolchain])
        entry = header.encode() + b"\n" + code.binary
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / key).write_bytes(_checksum(key, entry) + b"\n" + entry)
        except OSError as error:
            warnings.warn(f"compiled kernels are not cached in {self.folder}: {error.strerror}", stacklevel=1)


def _checksum(key: str, entry: bytes) -> bytes:
    """It does not match if an entry is damaged, half written, or stored under another key."""
    return sha256(key.encode() + entry).hexdigest().encode()


class CompilePool:
    """Processes, because NVRTC hardly scales over threads. They yield the CPU to timing."""

    def __init__(self, cache: Cache | None = None, workers: int | None = None) -> None:
        self.workers = workers or len(os.sched_getaffinity(0))
        self._cache = cache or FolderCache()
        self._threads = ThreadPoolExecutor(self.workers, "compile")
        self._children: dict[int, Child] = {}  # by thread
        self._running: dict[str, Future[CodeObject]] = {}

    def submit(self, build: Build, target: Target) -> Future[CodeObject]:
        """Start a build, or join the same one if it is under way. The future may raise CompileError."""
        source = kernels.source(build, target)
        toolchain = backends.compiler(target.platform).toolchain
        key = sha256("\0".join((toolchain, target.platform, target.id, source)).encode()).hexdigest()
        if (future := self._running.get(key)) is None:
            future = self._running[key] = self._threads.submit(self._build, key, source, target)
            future.add_done_callback(lambda _: self._running.pop(key, None))
        return future

    def compile(self, plan: Plan, target: Target) -> tuple[CodeObject, ...]:
        return tuple(future.result() for future in [self.submit(build, target) for build in plan.builds])

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for child in list(self._children.values()):
            child.interrupt()
        self._threads.shutdown()
        for child in self._children.values():
            child.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _build(self, key: str, source: str, target: Target) -> CodeObject:
        if (code := self._cache.get(key)) is None:
            child = self._children.setdefault(threading.get_ident(), Child(niceness=10))
            try:
                code = child.call(_compile, source, target)
            except ChildDiedError as error:
                raise CompileError(f"the compiler died: {error}") from None
            self._cache.put(key, code)
        return code


def _compile(source: str, target: Target) -> CodeObject:
    deadline(DEADLINE_S)
    return backends.compile_source(source, target)
