"""A farm as real processes on loopback, for the benchmarks here and for the tests."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx

ROOT = Path(__file__).resolve().parent.parent

T = TypeVar("T")


def until(condition: Callable[[], T | None], seconds: float = 120, pause: float = 0.05) -> T:
    """The first true value that `condition` gives."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not true after {seconds} s")
        time.sleep(pause)
    return value


class Node:
    """One process, with its log in a file."""

    def __init__(self, arguments: Sequence[str], environment: dict[str, str], log: Path) -> None:
        self.log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [sys.executable, *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def events(self, message: str) -> Iterator[dict[str, Any]]:
        for line in self.log.read_text().splitlines():
            with suppress(ValueError, LookupError):
                if (event := json.loads(line))["message"] == message:
                    yield event

    def wait_for(self, message: str) -> dict[str, Any]:
        def logged() -> dict[str, Any] | None:
            ended = self.process.poll() is not None
            event = next(self.events(message), None)
            if ended and not event:
                raise RuntimeError(f"it exited with {self.process.returncode}:\n{self.log.read_text()}")
            return event

        return until(logged)

    def signal(self, number: int) -> None:
        """Signal the process and its workers, as if their host had failed."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait(120)

    def kill(self) -> None:
        if self.process.poll() is None:
            self.signal(signal.SIGKILL)
            self.process.wait()


class Farm:
    """Starts nodes on one database, and kills what is left of them at the end."""

    def __init__(self, folder: Path, database: str | None = None, **settings: object) -> None:
        self.folder = folder
        self.database = database or str(folder / "finfarm.db")
        self.url = ""
        self.nodes: list[Node] = []
        self._settings = {f"FINFARM_{name.upper()}": str(value) for name, value in settings.items()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for node in self.nodes:
            node.kill()

    def python(self, *arguments: str, **variables: str) -> Node:
        inherited = {name: value for name, value in os.environ.items() if not name.endswith("_TOKEN")}
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        own = {"PYTHONPATH": path, "FINFARM_DB": self.database, **self._settings, **variables}
        self.nodes.append(Node(arguments, inherited | own, self.folder / f"node-{len(self.nodes)}.log"))
        return self.nodes[-1]

    def start(self, *arguments: str, **variables: str) -> Node:
        return self.python("-m", "finfarm", *arguments, **variables)

    def serve(self, *arguments: str) -> Node:
        """A server that is ready. One that is started again gets the same port."""
        node = self.start("serve", "--port", str(httpx.URL(self.url).port or 0), *arguments)
        self.url = node.wait_for("listening")["url"]
        return node
