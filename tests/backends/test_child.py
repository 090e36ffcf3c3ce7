import operator
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from finfarm.backends.child import Child, ChildDiedError, InterruptedCallError


@pytest.fixture
def child():
    with closing(Child()) as child:
        yield child


def test_results_and_exceptions_come_back_from_one_process(child):
    first = child.call(os.getpid)
    with pytest.raises(ZeroDivisionError):
        child.call(operator.truediv, 1, 0)
    assert child.call(os.getpid) == first != os.getpid()


def test_a_death_is_explained_and_the_child_replaced(child):
    child.call(os.write, 2, b"last words")
    with pytest.raises(ChildDiedError, match=r"Aborted\nlast words"):
        child.call(os.abort)
    assert child.call(abs, -2) == 2


def test_another_thread_can_interrupt(child):
    threading.Timer(0.2, child.interrupt).start()
    with pytest.raises(InterruptedCallError):
        child.call(time.sleep, 60)
    assert child.call(abs, -2) == 2


def test_a_busy_child_does_not_outlive_its_parent():
    script = (
        "import os, time; from finfarm.backends.child import Child\n"
        "child = Child(); print(child.call(os.getpid), flush=True); child.call(time.sleep, 60)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        status = Path("/proc", parent.stdout.readline().decode().strip(), "status")
        parent.send_signal(signal.SIGKILL)
    for _ in range(200):
        try:
            if "zombie" in status.read_text():
                return
        except OSError:
            return
        time.sleep(0.05)
    pytest.fail("the child is still running")


def test_sigterm_is_for_the_parent_to_handle(child):
    pid = child.call(os.getpid)
    child.call(os.kill, pid, signal.SIGTERM)
    assert child.call(os.getpid) == pid
