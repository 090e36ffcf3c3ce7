"""Kernels as CUDA's and HIP's users write them, and kernels that define the library's names themselves."""

import numpy as np
import pytest

from finfarm import kernels
from finfarm.backends.base import CompileError
from finfarm.core import Target
from finfarm.core.plan import Build
from tests.kernels.running import COMPILED_FOR, compiled, run

CUDA = r"""
#include <cuda_runtime.h>
#include "hip/hip_runtime.h"
#  include <cuda_fp16.h>
#include <cstdint>

__constant__ float weights[2] = {1, 10};
extern __shared__ float at_file_scope[];

__device__ __forceinline__ float2 fmaxf(float2 a, float2 b) { return make_float2(fmaxf(a.x, b.x), fmaxf(a.y, b.y)); }
__host__ __device__ inline size_t flat(uint x, uint y, uint z) { return (z * 5 + y) * 7 + x; }
template <class T> __device__ __noinline__ T twice(T x) { return x + x; }
template <int N>
__global__ void never_launched(int* out) { *out = N; }

// A __global__ in a comment.
__global__ void __launch_bounds__(128) indices(uint32_t* __restrict__ out) {
    out[flat(threadIdx.x, threadIdx.y, threadIdx.z)] = threadIdx.x + 10 * threadIdx.y + 100 * threadIdx.z
                                                       + 1000 * (blockDim.x + 10 * blockDim.y + 100 * blockDim.z);
}

extern "C"
__global__ __launch_bounds__(256, 2) void reverse(float4* data) {
    extern __shared__ __align__(16) unsigned char bytes[];
    __shared__ float4 also[100];
    reinterpret_cast<float4*>(bytes)[threadIdx.x] = also[threadIdx.x] = __ldg(data + threadIdx.x);
    __syncthreads();
    float* other = at_file_scope + 4 * (blockDim.x - 1 - threadIdx.x);
    float2 high = fmaxf(make_float2(other[0], other[1]), make_float2(0, 0));
    data[threadIdx.x] = make_float4(high.x, high.y, twice(other[2]), also[threadIdx.x].w * weights[threadIdx.x % 2]);
}

static __global__ void total(float* data, int* counts) {
    float sum = data[threadIdx.x + 1];
    if (threadIdx.x < 32) {
        #pragma unroll
        for (int offset = 16; offset > 0; offset /= 2) sum += __shfl_down_sync(0xffffffff, sum, offset);
        if (threadIdx.x == 0) atomicAdd(data, sum);
    }
    __syncthreads();
    assert(threadIdx.x < 1024);
    atomicAdd(counts, 1), atomicMax(counts + 1, std::min(int(threadIdx.x), 70));
    atomicOr(counts + 2, 1 << threadIdx.x % 3);
    if (atomicCAS(counts + 3, 0, 5) == 0) atomicExch(counts + 4, INT_MAX);
}

void __global__ lanes(int* out) {
    int lane = threadIdx.x % warpSize, *mine = out + 8 * threadIdx.x;
    mine[0] = warpSize;
    mine[1] = __shfl_up_sync(~0u, lane, 3, 8);
    mine[2] = __shfl_down(double(lane), 3, 8);
    mine[3] = __shfl_xor_sync(~0u, (long long)lane << 32, 5) >> 32;
    int first = lane;
    if (lane < 4) first = __shfl_sync(0xf, lane + 100, 2);
    mine[4] = __shfl_sync(~0u, first, 1, 16);
    __syncwarp();
    mine[5] = __popcll(__ballot_sync(~0u, lane % 4 == 0));
    mine[6] = __any_sync(~0u, lane == 7) + 2 * __all_sync(~0u, lane < 7);
    mine[7] = __ffs(8) + __clz(1) + __float_as_int(0);
}

extern "C" {
__global__ void halves(half2* pairs, __nv_bfloat16* others) {
    half2 pair = pairs[threadIdx.x];
    pair = __hfma2(pair, __float2half2_rn(2), pair * pair);
    pair += __floats2half2_rn(1, 2);
    __half low = __low2half(pair);
    low -= __float2half(0.5f);
    pairs[threadIdx.x] = make_half2(__hmul(low, 2), __half22float2(pair).y);
    others[threadIdx.x] = __float2bfloat16(__half2float(low));
}
}
"""
IMITATED = pytest.mark.parametrize("imitate", ["sm_90", "gfx90a"])


@pytest.mark.parametrize("arch", [*COMPILED_FOR, "sm_75"])
def test_cuda_compiles_for_gpus_and_kernels_keep_their_names(arch):
    found = {used.kernel for used in compiled(CUDA, Target.parse(arch)).kernels}
    assert found >= {"indices", "reverse", "total", "lanes", "halves"}


@IMITATED
def test_a_block_has_three_axes(imitate):
    (out,) = run(CUDA, "indices", np.zeros((3, 5, 7), np.uint32), block=(7, 5, 3), imitate=imitate)
    z, y, x = np.indices(out.shape)
    assert (out == x + 10 * y + 100 * z + 357000).all()


@IMITATED
def test_extern_shared_arrays_are_one_memory_apart_from_the_static(imitate):
    x = np.random.default_rng(0).normal(size=(100, 4)).astype(np.float32)
    (out,) = run(CUDA, "reverse", x, block=(100, 1, 1), shared_bytes=1600, imitate=imitate)
    assert (out[:, :2] == x[::-1, :2].clip(0)).all()
    assert (out[:, 2] == 2 * x[::-1, 2]).all()
    assert (out[:, 3] == x[:, 3] * np.float32([1, 10] * 50)).all()


def test_extern_shared_memory_does_not_count_as_static_on_the_cpu():
    assert 1600 <= compiled(CUDA, Target.parse("cpu")).kernels[0].shared_bytes <= 1616


@IMITATED
def test_part_of_a_wave_may_shuffle_and_atomics_count(imitate):
    data, counts = np.arange(81, dtype=np.float32), np.zeros(5, np.int32)
    data, counts = run(CUDA, "total", data, counts, grid=(3, 1, 1), block=(80, 1, 1), imitate=imitate)
    assert data[0] == 3 * sum(range(33))
    assert counts.tolist() == [240, 70, 7, 5, 2**31 - 1]


@IMITATED
def test_shuffles_and_votes(imitate):
    (out,) = run(CUDA, "lanes", np.zeros((128, 8), np.int32), block=(128, 1, 1), imitate=imitate)
    wave = out[0, 0]
    for thread, row in enumerate(out.tolist()):
        lane = thread % wave
        up, down = lane - 3 * (lane % 8 >= 3), lane + 3 * (lane % 8 < 5)
        assert row == [wave, up, down, lane ^ 5, lane // 16 * 16 + 1 if lane >= 16 else 102, wave // 4, 1, 35]


def test_half_precision():
    x = (np.arange(128) % 9).astype(np.float16).reshape(64, 2)
    pairs, others = run(CUDA, "halves", x, np.zeros(64, np.uint16))
    low, high = (2 * x + x * x + np.float16([0.5, 2])).T
    assert (pairs == np.stack([2 * low, high], 1)).all()
    assert (others == low.astype(np.float32).view(np.uint32) >> 16).all()


OWN_NAMES = """
#if ON_CPU || defined(__AMDGCN__)  // NVRTC has always had these
DEVICE float exp(float x) { return 1 + x; }
DEVICE int max(int a, int b) { return a < b ? b : a; }
template <class V> DEVICE V min(V, V) { return 7; }
using float4 = float __attribute__((ext_vector_type(4)));
struct alignas(8) int2 { int low, high; };
constexpr int warpSize = 3;
enum Step { floor, ceil };
#define OWN(at) out[at] = exp(2.0f), out[at + 1] = max(threadIdx.x - 1, 0), out[at + 2] = min(1, 2), \\
                out[at + 3] = float4(2).w + int2{1, 2}.high + warpSize + ceil + make_float2(0, 0).x
#else
#define OWN(at) out[at] = 3, out[at + 1] = 0, out[at + 2] = 7, out[at + 3] = 8
#endif
typedef unsigned long long uint64_t;
constexpr float INFINITY = 9;
template <class V> DEVICE V wave_max(V) { return 11; }
template <int THREADS> DEVICE float block_sum(float) { return THREADS; }
DEVICE float block_max(float, float* scratch) { return *scratch; }

KERNEL own(float* out) {
    if (threadIdx.x) return;
    OWN(0);
    float log = logf(1), abs = 4;
    out[4] = INFINITY + uint64_t(1) + uint32_t(1) + (FLT_MAX > 0) + log + abs;
    out[5] = wave_max(1.0f) + block_sum<20>(1) + block_max(1.0f, out);
}
"""


def test_a_kernel_keeps_its_own_definitions():
    assert run(OWN_NAMES, "own", np.zeros(6, np.float32))[0].tolist() == [3, 0, 7, 8, 16, 34]
    for arch in COMPILED_FOR:
        assert compiled(OWN_NAMES, Target.parse(arch)).kernels


def test_a_kernel_gets_only_the_headers_that_it_uses():
    def headers(source, **macros):
        text = kernels.source(Build("k.hip", tuple(macros.items()), source=source), Target.parse("gfx942"))
        return {name for name in ("math", "warp", "vectors") if f'"library/{name}.h"' in text}

    assert headers("KERNEL k(float* x) { float max = *x; }  // exp(x)") == set()
    assert headers("KERNEL k(float* x) { *x = exp(*x); }") == {"math"}
    assert headers("KERNEL k(V* x) {}", V="float4") == {"vectors"}


def test_a_kernel_is_scanned_once_for_all_its_builds(monkeypatch):
    scans, needs = [], kernels.library.needs
    monkeypatch.setattr(kernels.library, "needs", lambda *args: scans.append(1) or needs(*args))
    for size in range(3):
        kernels.source(
            Build("k.hip", (("SPAN", f"{size}, 1u"),), source="KERNEL once() {}"), Target.parse("cpu")
        )
    assert len(scans) == 1


@pytest.mark.parametrize("arch", ["cpu", "gfx942", "sm_90"])
@pytest.mark.parametrize("header", ["<cub/cub.cuh>", '"absent.h"'])
def test_a_missing_header_is_a_compile_error_that_names_it(arch, header):
    with pytest.raises(CompileError, match=header[1:-1]):
        compiled(f"#include {header}\nKERNEL k() {{}}", Target.parse(arch))
