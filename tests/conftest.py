import gc
import os
import signal
import tempfile

import pytest

from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator


def pytest_configure():
    gc.set_threshold(50_000)  # or the collector keeps walking the objects of PyTorch and the other libraries
    # For the tests' few small graphs, Inductor's probes of the processor and its precompiled header take longest.
    os.environ.update(TORCHINDUCTOR_VEC_ISA_OK="0", TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS="0")


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Keep the tests, and the processes they start, away from the user's data, cache and device locks."""
    root = tmp_path_factory.mktemp("home")
    cache = os.environ.get("FINFARM_TEST_CACHE", tmp_path_factory.getbasetemp().parent / "finfarm-objects")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("FINFARM_DB", "FINFARM_SERVER", "FINFARM_TOKEN"):
            patch.delenv(name, raising=False)
        patch.setenv("FINFARM_DEVICE", os.environ.get("FINFARM_TEST_DEVICE", "cpu"))
        patch.setenv("FINFARM_CACHE", str(cache))
        patch.setenv("XDG_DATA_HOME", str(root))
        patch.setenv("TMPDIR", str(root))
        patch.setattr(tempfile, "tempdir", None)
        yield


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell's background job ignores SIGINT, and so would the processes that the tests send it to."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def pool(private_folders):
    with CompilePool() as pool:
        yield pool


@pytest.fixture(scope="session")
def evaluator(private_folders):
    with Evaluator() as evaluator:
        yield evaluator
