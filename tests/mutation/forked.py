"""Run a check in a fork, so that a mutant's crash costs milliseconds and the problem's set-up survives it."""

import os
import resource
import signal
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence

from finfarm.backends.base import CodeObject

Check = Callable[[Sequence[CodeObject]], None]
WALL_SECONDS = 60  # for a mutant that hangs without using the processor


def failures(
    check: Check, original: Sequence[CodeObject], mutants: Iterable[Sequence[CodeObject]]
) -> list[str]:
    """How each mutant fails the check, or "" if it passes. The original must pass, and sets the deadline."""
    began = time.process_time()
    check(original)
    seconds = 0.5 + 3 * (time.process_time() - began)
    return [_failure(check, objects, seconds) for objects in mutants]


def _failure(check: Check, objects: Sequence[CodeObject], seconds: float) -> str:
    with tempfile.TemporaryFile() as output:
        if (child := os.fork()) == 0:
            status = 1
            try:
                os.dup2(output.fileno(), 2)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                signal.setitimer(
                    signal.ITIMER_PROF, seconds
                )  # processor time, which other load does not use up
                signal.alarm(WALL_SECONDS)
                check(objects)
                status = 0
            except Exception as error:
                os.write(2, f"{type(error).__name__}: {error}".encode())
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output.seek(0)
        message = output.read(500).decode(errors="replace").strip()
    if -status in (signal.SIGPROF, signal.SIGALRM):
        return "hang"
    return f"crash: {message or signal.strsignal(-status)}" if status < 0 else message * status
