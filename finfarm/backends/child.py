"""A child process that runs functions for its parent, so that a crash or a hang costs only the child."""

import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import ParamSpec, TypeVar

import cloudpickle

P = ParamSpec("P")
R = TypeVar("R")


class ChildDiedError(Exception):
    """The child ended in mid-call. The message has the signal and its last output."""


class DeadlineError(ChildDiedError):
    """The call ran past the deadline that it set with `deadline`."""


class InterruptedCallError(Exception):
    """Another thread called `interrupt`."""


def deadline(seconds: float) -> None:
    """In the child: die unless this call returns in time. The OS enforces it, whatever the parent does."""
    signal.setitimer(signal.ITIMER_REAL, seconds)


def within(seconds: float, function: Callable[[], R]) -> R:
    """In the child: call a function under a deadline."""
    deadline(seconds)
    return function()


class Child:
    """Starts on the first call, and again after a death. One thread calls it at a time."""

    def __init__(self, niceness: int = 0) -> None:
        self._niceness = niceness
        self._process: subprocess.Popen[bytes] | None = None
        self._interrupted = False

    def call(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Run a module-level function in the child. Its result or its exception comes back."""
        process = self._process or self._start()
        try:
            if self._interrupted:
                raise EOFError
            # Unlike pickle, cloudpickle can send a class that a script defines.
            self._pipe.send_bytes(cloudpickle.dumps((function, args, kwargs)))
            result: R
            result, error = self._pipe.recv()
        except (EOFError, OSError):
            raise self._death(process) from None
        except BaseException:  # Ctrl-C: the late reply must not answer the next call
            self.close()
            raise
        if error:
            raise error
        return result

    def interrupt(self) -> None:
        """Make the call in progress, or else the next one, raise InterruptedCallError."""
        self._interrupted = True
        if process := self._process:
            process.kill()

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.wait()
            self._pipe.close()
            self._output.close()

    def _start(self) -> subprocess.Popen[bytes]:
        self._pipe, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        main = f"from {__name__} import serve; serve({theirs.fileno()}, {self._niceness})"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", main],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                process_group=0,  # Ctrl-C is for the parent to handle
            )
        return self._process

    def _death(self, process: subprocess.Popen[bytes]) -> Exception:
        self._output.seek(0)
        output = self._output.read()[-2000:].decode(errors="replace").strip()
        self.close()
        if self._interrupted:
            self._interrupted = False
            return InterruptedCallError()
        status = process.returncode
        if status == -signal.SIGALRM:
            return DeadlineError("it ran past its deadline")
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return ChildDiedError(f"{cause}\n{output}".strip())


def serve(descriptor: int, niceness: int) -> None:
    """The child's main loop."""
    # A service manager sends SIGTERM to every process. Dying of it would count as the candidate's crash.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    os.nice(niceness)
    threading.Thread(target=_die_with_parent, args=(descriptor,), daemon=True).start()
    pipe = Connection(descriptor)
    while True:
        function, args, kwargs = pipe.recv()
        reply: tuple[object, Exception | None]
        try:
            reply = function(*args, **kwargs), None
        except Exception as error:
            error.add_note(traceback.format_exc())
            reply = None, error
        deadline(0)
        pipe.send(reply)


def _die_with_parent(descriptor: int) -> None:
    """The pipe hangs up however the parent ends, kill -9 included. Then no kernel or compiler may run on."""
    hang_up = select.poll()
    hang_up.register(descriptor, select.POLLHUP)
    hang_up.poll()
    os.killpg(0, signal.SIGKILL)
