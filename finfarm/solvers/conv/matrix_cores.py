"""What the solvers that use kernels/matrix/tile.h have in common."""

from collections.abc import Callable
from math import cbrt
from typing import Literal

from finfarm.core import DType, Target
from finfarm.core.plan import Argument, Build, Launch
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import Params, ceil_div, combinations, round_up
from finfarm.solvers.conv.estimate import REGISTER_FILE, is_amd

MAX_REGISTERS = 250
MAX_SUM_LENGTH = 32768  # matrix cores may truncate as they add; a longer sum's bias exceeds the error bound
REDUCE_THREADS = 256
L2_RATE, SHARED_RATE = 28, 128  # bytes per clock on one compute unit
VECTOR_RATE = {64: 64, 32: 128}  # by wave size: the lanes that one of AMD's compute units runs in a clock
VARIED = 8  # configurations; see with_choices


def available(target: Target) -> bool:
    return bool(target.features & {"mma", "mfma", "wmma_gfx11", "wmma_gfx12"})


def why_not(problem: Conv, target: Target, *, tf32: bool = False) -> str | None:
    """`tf32` says whether the solver's kernel can multiply fp32 elements as TF32."""
    if not available(target):
        return f"{target.arch} has no matrix cores"
    if problem.dtype is DType.FP32 and not (tf32 and problem.tf32):
        return "it takes fp16, bf16 and int8" + ", and fp32 with --tf32 1" * tf32
    if problem.tf32 and not target.features & {"mma", "mfma_xf32"}:
        return f"{target.arch}'s matrix cores have no TF32"
    if problem.groups > 1 and problem.c * problem.k < 16 * problem.groups**2:
        return "groups this small would fill too little of a matrix tile"
    return None


def why_tf32_is_faster(problem: Conv, target: Target) -> str | None:
    """A reason for a true-fp32 GEMM to decline. On some chips TF32 has only twice the rate of fp32."""
    faster = (
        problem.tf32 and target.fp16_rate >= 8 * target.fp32_rate and not why_not(problem, target, tf32=True)
    )
    return "TF32 on the matrix cores is several times faster" if faster else None


def subnormal_macros(problem: Conv, target: Target, dy_operand: Literal["A", "B"] = "A") -> dict[str, int]:
    """What keeps small fp16 gradients on a chip that flushes them. See kernels/matrix/accumulators.h."""
    return {f"KEEP_SUBNORMALS_{dy_operand}": 1} if products(problem, target) == 2 else {}


def products(problem: Conv, target: Target) -> int:
    """The matrix products for each one of the convolution's: keeping subnormals takes a second."""
    backward = problem.direction is not Direction.FORWARD
    return 2 if backward and problem.dtype is DType.FP16 and target.has("mfma_flush") else 1


def schedules(target: Target) -> range:
    """The values of SCHEDULE in kernels/matrix/schedule.h."""
    return range(3 if target.has("mfma") else 2 if is_amd(target) else 1)


def with_choices(
    ranked: list[Params], target: Target, fits_32: Callable[[Params], bool] | None = None
) -> list[Params]:
    """On AMD, adds the choices that no estimate can make, for the first few configurations.

    `schedule` is SCHEDULE. `mfma_32` takes MFMA's 32 × 32 instructions, where `fits_32`.
    """
    if not is_amd(target):
        return ranked
    sides = {"mfma_32": (0, 1)} if fits_32 and target.has("mfma") else {}
    plain, *others = combinations(schedule=schedules(target), **sides)
    varied = [
        params | choice
        for params in ranked[:VARIED]
        for choice in others
        if not choice.get("mfma_32") or (fits_32 and fits_32(params))
    ]
    ranked = [params | plain for params in ranked]
    return ranked[:VARIED] + varied + ranked[VARIED:]


def choice_macros(params: Params) -> dict[str, int]:
    return {name.upper(): params[name] for name in ("schedule", "mfma_32") if name in params}


def fragment_bytes(target: Target) -> int:
    """The depth of a fragment."""
    return 64 if target.has("mfma") else 32


def fragment_words(target: Target) -> int:
    """The registers per thread that hold one fragment."""
    return 8 if target.has("wmma_gfx11") else 4


def matrix_rate(target: Target, dtype: DType) -> float:
    """Multiply-adds per clock on one compute unit. From Hopper on, mma.sync cannot reach the chip's peak."""
    share = 0.62 if target.has("tma") else 0.9
    return share * target.fp16_rate / dtype.size


def resident_blocks(target: Target, threads: int, registers: int, shared_bytes: int) -> int:
    """Blocks per compute unit. NVIDIA reserves 1 KiB of shared memory for each."""
    reserve, by_registers = 1024, REGISTER_FILE // (registers * threads)
    if is_amd(target):  # each of four SIMDs gives out its own registers, in eights
        file = 1024 if target.wave == 32 else 512 if target.has("mfma") else 256
        reserve, by_registers = 0, file // round_up(registers, 8) * 4 * target.wave // threads
    return min(
        target.shared_per_cu // (shared_bytes + reserve), by_registers, target.threads_per_cu // threads, 8
    )


def shared_rate(target: Target) -> int:
    """Bytes per clock. gfx950 and RDNA's work-group processors have twice the banks."""
    wide = target.has("lds_transpose") or (is_amd(target) and target.wave == 32)
    return 2 * SHARED_RATE if wide else SHARED_RATE


def lone_wave_slowdown(target: Target, resident_waves: int) -> float:
    """On AMD, a SIMD with one wave idles through that wave's barriers and reads."""
    return 1.5 if is_amd(target) and resident_waves < 8 else 1


def min_blocks_per_cu(target: Target, resident: int) -> int:
    """BOUNDS's second argument. NVIDIA's compiler needs it to limit its register use; AMD's does not."""
    return min(resident, 4) if target.has("mma") else 1


def overlapped(a: float, b: float, c: float = 0, d: float = 0) -> float:
    """The total time of activities that overlap imperfectly: between their maximum and their sum."""
    return cbrt(a * a * a + b * b * b + c * c * c + d * d * d)


def threads_per_sum(splits: int) -> int:
    """How many threads share one sum in conv/partial_sums.h, so that each adds up to 8 partial sums."""
    return min(1 << (splits // 8).bit_length(), 32)


def reduce_launch(
    build: Build, kernel: str, pieces: int, splits: int, size: int, args: tuple[Argument, ...]
) -> Launch:
    """The launch of a kernel that calls add_partial_sums."""
    blocks = pieces * ceil_div(size * threads_per_sum(splits), 4 * REDUCE_THREADS)
    return Launch(build, kernel, (blocks, 1, 1), REDUCE_THREADS, args, early=True)
