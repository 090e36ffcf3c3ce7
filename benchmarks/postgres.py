"""A throwaway PostgreSQL on loopback, for runs that restart their database or choose its password."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self


def programs() -> Path | None:
    """The folder with PostgreSQL's server programs: on the PATH, or where Debian keeps them."""
    found = shutil.which("pg_ctl") or max(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None)
    return Path(found).resolve().parent if found else None


def _signal_all(processes: list[int], number: int) -> None:
    for pid in processes:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


class Postgres:
    """The user and the database are both `finfarm`. With no password, anyone on this machine is let in.

    Its files are temporary, unless `keep` names a folder to keep them in.
    """

    def __init__(self, password: str | None = None, keep: Path | None = None) -> None:
        self._password, self._keep = password, keep
        self._user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        self._folder = keep or Path(
            tempfile.mkdtemp(prefix="finfarm-postgres-", dir="/tmp" if self._user else None)
        )
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"postgresql://finfarm@127.0.0.1:{self.port}/finfarm"

    def __enter__(self) -> Self:
        if (self._folder / "data").exists():
            self.start()
            return self
        self._folder.mkdir(exist_ok=True)
        (self._folder / "password").write_text(self._password or "unused")
        if self._user:
            shutil.chown(self._folder, self._user)
        method = "scram-sha-256" if self._password else "trust"
        try:
            self._run(
                "initdb", "-D", "data", "-U", "finfarm", "-A", method, "--pwfile=password", "-E", "UTF8", "-N"
            )
            self.start()
            self._run("createdb", "-h", "127.0.0.1", "-p", str(self.port), "-U", "finfarm", "finfarm")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if (self._folder / "data/postmaster.pid").exists():
            self._run("pg_ctl", "-D", "data", "-m", "fast" if self._keep else "immediate", "-w", "stop")
        if not self._keep:
            shutil.rmtree(self._folder)

    def start(self) -> None:
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c max_connections=300"
        self._run("pg_ctl", "-D", "data", "-l", "log", "-o", options, "-w", "start")

    def crash(self) -> None:
        """Stop with no checkpoint, so that the next start has to recover."""
        self._run("pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop")

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Suspend the server and its children, so that connections stay open and nothing answers."""
        server = int((self._folder / "data/postmaster.pid").read_text().split()[0])
        os.kill(server, signal.SIGSTOP)
        children = [int(pid) for pid in Path(f"/proc/{server}/task/{server}/children").read_text().split()]
        _signal_all(children, signal.SIGSTOP)
        try:
            yield
        finally:
            _signal_all([*children, server], signal.SIGCONT)

    def _run(self, program: str, *arguments: str) -> None:
        folder = programs()
        if folder is None:
            raise RuntimeError("PostgreSQL's server programs are not installed")
        subprocess.run(
            [folder / program, *arguments],
            cwd=self._folder,
            env={**os.environ, "PGPASSWORD": self._password or ""},
            user=self._user,
            stdout=subprocess.DEVNULL,
            check=True,
        )
