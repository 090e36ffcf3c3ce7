"""The host time of a call to a prepared kernel, the CUDA driver's share of it, and PyTorch's for the same problem.

python -m benchmarks.launch [--db PATH]
"""

import argparse
import ctypes
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from unittest.mock import patch

import torch

import finfarm
from benchmarks import peers
from finfarm.backends import open_device
from finfarm.core import Role
from finfarm.formats import parse_problem
from finfarm.runtime.kernel import native_launcher
from finfarm.tuning import vendor

CONV = "convfp16 -n 32 -c 128 -H 28 -W 28 -k 128 -p 1 -q 1"
NORM = "bnormfp16 -n 32 -c 128 -H 28 -W 28 -m 1 -s 1"
COMMANDS = (
    *(f"{CONV} -F {passes} -I NHWC -f NHWC -O NHWC" for passes in (1, 4)),
    *(f"{CONV} -F {passes}" for passes in (1, 4)),
    f"{NORM} --forw 1 -r 1",
    f"{NORM} --forw 0 -b 1 --layout NHWC",
)
DEVICE = "nvidia:0"
CALLS = 100  # few enough that the driver's queue never fills


def host_us(call: Callable[[], object]) -> float:
    def sample() -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(CALLS):
            call()
        return 1e6 * (time.perf_counter() - began) / CALLS

    return median(sample() for _ in range(21))


def without_driver(command: str, db: str | None) -> Callable[..., object]:
    """The same kernel, with the driver's launches and clears replaced by a function that only returns 0."""
    nothing = ctypes.cast(ctypes.CDLL("libm.so.6").fegetround, ctypes.c_void_p).value
    device, kernel = open_device(DEVICE), finfarm.prepare(command, device=DEVICE, db=db)
    with patch.object(device, "driver", device.driver._replace(launch=nothing, fill=nothing)):
        native_launcher(kernel)
    return kernel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", help="use its winners; an untuned problem runs the predicted kernel")
    db = parser.parse_args().db
    for command in COMMANDS:
        problem = parse_problem(command)[0].problem
        tensors, kernel = peers.tensors(problem), finfarm.prepare(command, device=DEVICE, db=db)
        inputs = {t.name: tensors[t.name] for t in problem.tensors if t.role is not Role.OUT}
        own, theirs = host_us(partial(kernel, **inputs)), host_us(partial(vendor.compute, problem, tensors))
        steps = len(kernel._program.plan.steps)
        driver = own - host_us(partial(without_driver(command, db), **inputs))
        print(
            f"{own:5.1f} µs, {driver:4.1f} in the driver's {steps} calls; PyTorch {theirs:5.1f} µs: {command}"
        )


if __name__ == "__main__":
    main()
