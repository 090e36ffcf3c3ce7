"""The device's calls, through the real binding, against a double of the driver."""

import os
import subprocess
import sys
from pathlib import Path

from finfarm.backends.cpu import compiler
from finfarm.core.plan import Buffer, Build, Clear, Launch, Plan, TensorMap
from finfarm.runtime.program import Program


def exercise():
    from finfarm.backends.nvidia.device import NvidiaDevice

    device = NvidiaDevice(0)
    assert (device.info.target.arch, device.info.target.num_cu, device.info.name) == ("sm_90", 132, "H")
    tiled = TensorMap(Buffer("x", 16), 2, (64, 7, 1), (128, 896), (64, 32, 1), (1, 1, 1), 128)
    im2col = TensorMap(
        Buffer("x"), 2, (8, 5, 5, 1), (16, 80, 400), (64, 48), (1,) * 4, 128, ((-1, -2), (-3, -4))
    )
    steps = (
        Clear(Buffer("x", 8), 4),
        Launch(
            Build("a"), "a", (32, 2, 1), 128, (Buffer("x", 8),), shared_bytes=99_000, cluster=16, early=True
        ),
        Launch(Build("a"), "b", (3, 1, 1), 64, (tiled, im2col), cooperative=True, block=(16, 4, 1)),
    )
    program = Program(device, Plan(steps), [b"cubin"])
    with device.record(lambda: program({"x": 4096}, stream=7)) as replay:
        device.time(replay)
    program({"x": 8192}, stream=9)
    program({"x": 4096}, stream=0)
    device.upload(device.allocate(4), b"1234")
    device.copy(8, 16, 4)
    assert len(device.download(8, 4)) == 4
    device.free(8)
    program.close()
    with device.fenced(3 << 20) as fenced:
        assert fenced == (2**40 + (64 << 20), 4 << 20)


def count():
    from finfarm.backends.nvidia import device

    device._DRIVER = Path(__file__)
    device.count()


def run(function, tmp_path, **variables):
    double = compiler.create().compile_runtime(Path(__file__).with_name("driver.cpp").read_text())
    (tmp_path / "libcuda.so.1").write_bytes(double)
    env = {
        **os.environ,
        **variables,
        "LD_LIBRARY_PATH": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    return subprocess.run([sys.executable, __file__, function], env=env, capture_output=True, text=True)


def test_an_old_driver_is_told_what_it_needs(tmp_path):
    error = run("count", tmp_path, OLD_DRIVER="1").stderr
    assert "runs CUDA 12.4" in error and "driver 580 or later, or pip install 'cuda-bindings<13'" in error


def test_launches_reach_the_driver_as_planned(tmp_path):
    done = run("exercise", tmp_path)
    encoded = ["tiled 3 7 128 32", "im2col 4 -1 -4 48"]

    def steps(x, stream):
        return [
            f"fill {x + 8} 0 4 stream {stream}",
            f"launch 32 2 128x1 shared 99000 stream {stream} attribute 4=16 attribute 6=1 first {x + 8}",
            f"launch 3 1 16x4 shared 0 stream {stream} attribute 2=1 first {x + 16}",
        ]

    wanted = [*encoded, *steps(4096, 7), *encoded, *steps(8192, 9), *steps(4096, 0)]
    wanted += ["reserve 132", "allow 64 4: 1 0 3"]  # in MiB; device 0 may read and write
    assert done.stdout.splitlines() == wanted, done.stderr
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]]()
