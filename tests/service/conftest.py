from contextlib import ExitStack

import pytest

from benchmarks.farm import Farm
from finfarm.db import Store
from tests.service.application import Api

FRAGILE = """
from pathlib import Path
from finfarm.backends.base import DeviceError
from finfarm.backends.cpu.device import CpuDevice
from finfarm.core.plan import Build

def kernel(self, module, launch, sound=CpuDevice.kernel):
    if Path(__file__).with_name("dead").exists():
        raise DeviceError("it fell off the bus")
    if Path(__file__).with_name("wrong").exists() and launch.build != Build(""):  # the checks still run
        return lambda *_: None
    return sound(self, module, launch)

CpuDevice.kernel = kernel
"""

NEGATE = """
from finfarm.sdk import CustomKernel, DType, Role, Tensor

class Negate(CustomKernel):
    size: int
    source = 'extern "C" __global__ void negate(const float* x, float* y) { y[blockIdx.x] = -x[blockIdx.x]; }'

    @property
    def tensors(self):
        return Tensor("x", DType.FP32, (self.size,), Role.IN), Tensor("y", DType.FP32, (self.size,), Role.OUT)

    def reference(self, x):
        return {"y": -x}

    def space(self, target):
        return [{"block_size_x": 1}]

    def grid(self, params):
        return [self.size]
"""


@pytest.fixture
def make_api(tmp_path):
    with ExitStack() as stack:
        store = stack.enter_context(Store(tmp_path / "finfarm.db"))
        yield lambda **settings: stack.enter_context(Api(store, **settings))


@pytest.fixture
def api(make_api):
    return make_api()


@pytest.fixture
def any_api(store):
    """On SQLite, and among the slow tests on PostgreSQL too."""
    with Api(store) as api:
        yield api


@pytest.fixture
def farm(tmp_path):
    """Real processes on SQLite."""
    with Farm(tmp_path, worker_timeout_seconds=6) as farm:
        yield farm


@pytest.fixture
def fragile(tmp_path):
    """A folder for PYTHONPATH. Processes that have it find their CPU broken while it holds `dead` or `wrong`."""
    (folder := tmp_path / "fragile").mkdir()
    (folder / "sitecustomize.py").write_text(FRAGILE)
    return folder


@pytest.fixture
def own_operation(tmp_path):
    """A value for FINFARM_OPERATIONS, which adds the command `negate --size N`."""
    (path := tmp_path / "negate.py").write_text(NEGATE)
    return str(path)


@pytest.fixture
def fin_job():
    """A job that Tuna sent, and that Fin compiled with an empty -mcpu."""
    sizes = {"batchsize": 256, "in_channels": 64, "in_d": 1, "in_h": 56, "in_w": 56}
    flags = {
        "forw": 1,
        "back": 0,
        "mode": 1,
        "run": 1,
        "save": 1,
        "verify": 1,
        "alpha": 1,
        "beta": 0,
        "bias": 0,
    }
    return {
        "steps": ["miopen_find_compile"],
        "arch": "gfx908:sram-ecc+:xnack-",
        "num_cu": 120,
        "config_tuna_id": 28,
        "direction": 4,
        "dynamic_only": False,
        "config": {"cmd": "bnormfp16", "id": 28, "in_layout": "NCHW", "out_layout": "NCHW", **sizes, **flags},
    }
