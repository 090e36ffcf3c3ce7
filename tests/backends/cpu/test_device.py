import ctypes
import subprocess
import sys
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from finfarm import backends, kernels
from finfarm.backends.base import DeviceError
from finfarm.backends.cpu.compiler import CpuCompiler
from finfarm.core import Target
from finfarm.core.plan import Buffer, Build, Launch, Scalar, TensorMap

BUILD = Build("prelude/cpu_tensor_map.h")
SOURCE = r"""
KERNEL indices(i64* out, float a, int b, i64 c, int d, int e, float f, int g, int h, int i, int j) {
    u32 block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    u32 at = block * blockDim.x + threadIdx.x;
    out[at] = at + i64(a * f) + b + c + d + e + g + h + i + j;
}
KERNEL sums(float* out, int barrier) {
    __shared__ float of_wave[8];
    float sum = wave_sum(float(threadIdx.x));
    if (threadIdx.x % WAVE == 0) of_wave[threadIdx.x / WAVE] = sum;
    if (threadIdx.x >= WAVE) return;
    if (barrier) __syncthreads();
    out[threadIdx.x] = of_wave[threadIdx.x % 2];
}
KERNEL copies(float* data) {
    float* shared = (float*)dynamic_shared() + 4 * threadIdx.x;
    for (int i = 0; i < 3; i++) copy_async(shared + i, data + 8, i != 1), copy_commit();
    copy_wait<1>();
    if (threadIdx.x == 0) store(data, load<4>(shared));
}
KERNEL rounding(float* data) {
    float* mine = data + 2 * (blockIdx.x * blockDim.x + threadIdx.x);
    mine[0] = half(mine[0]), mine[1] = bfloat16(mine[1]);
}
KERNEL everyone(u32* data) {
    atomic_add(data, 1u);
    wait_for(data, gridDim.x * blockDim.x);
    data[1 + blockIdx.x] = data[0];
}
KERNEL arrivals(u32* data) { data[1 + atomic_add(data, 1u)] = blockIdx.x * blockDim.x + threadIdx.x; }
#if HAS_CLUSTER
KERNEL neighbours(u32* data) {
    data[blockIdx.x] = blockIdx.x;
    cluster_sync();
    u32 other = data[blockIdx.x ^ 3];
    cluster_sync();
    data[blockIdx.x] = other;
}
#endif
KERNEL fields(i64* out, const CpuTensorMap& map) {
    i64 values[] = {(i64)map.address, map.strides[2], map.shape[2], map.box[1], map.steps[1], map.lower[0],
                    map.upper[0], map.rank, map.swizzle, map.im2col};
    for (int i = 0; i < 10; i++) out[i] = values[i];
}
KERNEL misaligned(float* data) { store(data, load<4>(data + 5)); }
KERNEL past_dynamic(float* data) { dynamic_shared()[threadIdx.x] = 0; }
KERNEL past_static(float* data) {
    __shared__ volatile float few[4];
    few[threadIdx.x] = 0;
}
KERNEL divergent(float* data) { threadIdx.x ? __syncthreads() : wave_sync(); }
KERNEL forever(u32* data) { wait_for(data, 1); }
"""


@cache
def module(arch):
    target = Target.parse(arch).imitated()
    code = backends.compile_source(kernels.source(BUILD, target) + SOURCE, target)
    return backends.open_device("cpu").load(code.binary)


def run(kernel, data, *args, arch="sm_90", grid=(1, 1, 1), threads=128, **options):
    device = backends.open_device("cpu")
    address = device.allocate(data.nbytes)
    device.upload(address, data.tobytes())
    types = {"int": ctypes.c_int, "i64": ctypes.c_int64, "float": ctypes.c_float}
    values = [ctypes.c_void_p(address)] + [
        types[arg.ctype](arg.value) if isinstance(arg, Scalar) else ctypes.c_buffer(device.encode(arg, 4096))
        for arg in args
    ]
    places = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    launch = Launch(BUILD, kernel, grid, threads, (Buffer("data"), *args), **options)
    device.kernel(module(arch), launch)(ctypes.addressof(places), device.stream)
    result = np.frombuffer(device.download(address, data.nbytes), data.dtype)
    device.free(address)
    return result


def test_arguments_and_indices_reach_every_thread():
    ints = [Scalar("int", -(10**power)) for power in range(7)]
    args = [Scalar("float", 1.5), ints[0], Scalar("i64", 2**40), *ints[1:3], Scalar("float", 4), *ints[3:]]
    out = run("indices", np.zeros(24 * 128, np.int64), *args, grid=(2, 3, 4))
    assert (out == np.arange(24 * 128) + 6 + 2**40 - 1111111).all()


@pytest.mark.parametrize(("arch", "expected"), [("sm_90", [496, 1520]), ("gfx90a", [2016, 6112])])
def test_waves_have_the_imitated_size_and_ended_threads_leave_the_barrier(arch, expected):
    assert run("sums", np.zeros(64, np.float32), Scalar("int", 1), arch=arch)[:2].tolist() == expected


def test_a_missing_barrier_shows():
    assert np.isnan(run("sums", np.zeros(64, np.float32), Scalar("int", 0))[1])


def test_in_reverse_order_the_last_wave_and_the_last_block_run_first(monkeypatch):
    def arrivals():
        return run("arrivals", np.zeros(201, np.uint32), threads=100, grid=(2, 1, 1))[1:]

    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0})
    assert arrivals().tolist() == list(range(200))
    monkeypatch.setattr(backends.open_device("cpu"), "reverse_order", True)
    block = [*range(96, 100), *range(64, 96), *range(32, 64), *range(32)]
    assert arrivals().tolist() == [100 + thread for thread in block] + block


def test_fenced_memory_is_usable_and_its_neighbours_are_not():
    device = backends.open_device("cpu")
    with device.fenced(5000) as (start, size):
        assert (start % 256, size % 256, size >= 5000) == (0, 0, True)
        device.fill(start, 7, size, 0)
        assert device.download(start + size - 1, 1) == b"\7"
        maps = [line.split()[:2] for line in Path("/proc/self/maps").read_text().splitlines()]
    for address in (start - 1, start + size):
        spans = ((*(int(end, 16) for end in span.split("-")), rights) for span, rights in maps)
        assert [rights for low, high, rights in spans if low <= address < high] == ["---p"]


def test_a_copy_lands_only_at_its_wait():
    out = run("copies", np.full(16, 7, np.float32), shared_bytes=2048)
    np.testing.assert_array_equal(out[:4], [7, 0, np.nan, np.nan])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rounding_matches_numpy():
    words = np.random.default_rng(0).integers(0, 2**32, 8192, np.uint32)
    words[:4096] &= 0xFFFFF000  # many ties
    data = words.view(np.float32)
    out = run("rounding", data, grid=(32, 1, 1))
    np.testing.assert_array_equal(out[::2], data[::2].astype(np.float16).astype(np.float32))
    np.testing.assert_array_equal(out[1::2], data[1::2].astype(ml_dtypes.bfloat16).astype(np.float32))


def test_cooperative_blocks_wait_for_each_other():
    assert (run("everyone", np.zeros(10, np.uint32), grid=(9, 1, 1), cooperative=True) == 9 * 128).all()


def test_the_blocks_of_a_cluster_run_together():
    out = run("neighbours", np.zeros(12, np.uint32), grid=(12, 1, 1), cluster=4)
    assert (out == np.arange(12) ^ 3).all()


def test_a_tensor_map_arrives_with_its_fields():
    tensor_map = TensorMap(Buffer("x"), 2, (8, 9, 10), (16, 144), (8, 64), (1, 2, 1), 128, ((-1,), (-2,)))
    assert run("fields", np.zeros(10, np.int64), tensor_map).tolist() == [
        4096,
        144,
        10,
        64,
        2,
        -1,
        -2,
        3,
        128,
        1,
    ]


@pytest.mark.parametrize(
    "launch",
    [
        {"threads": 0},
        {"block": (1, 1, 128)},
        {"block": (8, 8, 1)},
        {"grid": (2**25, 1, 1)},
        {"threads": 2048},
        {"grid": (1, 65536, 1)},
        {"shared_bytes": 65537},
    ],
)
def test_a_launch_that_the_chip_would_refuse_is_refused(launch):
    with pytest.raises(DeviceError):
        run("rounding", np.zeros(1, np.float32), arch="gfx90a", **launch)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("misaligned", "misaligned address"),
        ("divergent", "deadlock: some threads"),
        pytest.param("past_dynamic", "past the end of its shared memory", marks=pytest.mark.slow),
        pytest.param("past_static", "past the end of its shared memory", marks=pytest.mark.slow),
        pytest.param("forever", "deadlock: every running block", marks=pytest.mark.slow),
    ],
)
def test_a_fault_stops_the_process_with_its_cause(kernel, message):
    script = f"import runpy, numpy; runpy.run_path({__file__!r})['run']({kernel!r}, numpy.zeros(16))"
    root = Path(backends.__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=root)
    assert done.returncode < 0
    assert message in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_both_processors_compile(machine):
    tool, target = CpuCompiler(machine), Target.parse("cpu")
    runtime = Path(backends.__file__).with_name("cpu").joinpath("runtime.cpp").read_text()
    library = tool.compile(kernels.source(BUILD, target) + SOURCE, target)
    assert "finfarm_launch" in {kernel.kernel for kernel in tool.inspect(tool.compile_runtime(runtime))[1]}
    assert "rounding" in {kernel.kernel for kernel in tool.inspect(library)[1]}


def test_every_name_of_a_device_opens_the_same_one():
    assert backends.open_device("cpu") is backends.open_device("cpu:0") is backends.open_device(name="cpu")
