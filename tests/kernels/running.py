"""Runs a kernel's source on the tests' device: a GPU with FINFARM_TEST_DEVICE, and else the CPU."""

import ctypes
from functools import cache
from math import prod

import numpy as np

from finfarm import backends, kernels
from finfarm.core import Target
from finfarm.core.plan import Buffer, Build, Launch

COMPILED_FOR = ["gfx90a", "gfx1201", "sm_90"]


def compiled(source, target, **macros):
    build = Build("test.hip", tuple(macros.items()), source=source)
    return backends.compile_source(kernels.source(build, target), target)


@cache
def _module(source, imitate, **macros):
    device = backends.open_device()
    target = device.info.target
    if imitate and target.platform == "cpu":
        target = Target.parse(imitate).imitated()
    return device.load(compiled(source, target, **macros).binary)


def run(source, kernel, *arrays, grid=(1, 1, 1), block=(64, 1, 1), shared_bytes=0, imitate=None, **macros):
    """The arrays as the kernel leaves them."""
    device = backends.open_device()
    addresses = [ctypes.c_void_p(device.allocate(array.nbytes)) for array in arrays]
    for address, array in zip(addresses, arrays, strict=True):
        device.upload(address.value, array.tobytes())
    places = (ctypes.c_void_p * len(arrays))(*map(ctypes.addressof, addresses))
    launch = Launch(
        Build(""), kernel, grid, prod(block), (Buffer("x"),) * len(arrays), shared_bytes, block=block
    )
    device.kernel(_module(source, imitate, **macros), launch)(ctypes.addressof(places), device.stream)
    results = []
    for address, array in zip(addresses, arrays, strict=True):
        data = device.download(address.value, array.nbytes)
        results.append(np.frombuffer(data, array.dtype).reshape(array.shape))
        device.free(address.value)
    return results
