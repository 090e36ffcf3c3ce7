"""What the solvers that use kernels/matrix/tile.h have in common."""

from math import cbrt

from finfarm.core import DType, Target
from finfarm.core.plan import Argument, Build, Launch
from finfarm.operations.conv.problem import Conv
from finfarm.solvers.base import ceil_div
from finfarm.solvers.conv.estimate import REGISTER_FILE

MAX_REGISTERS = 250
LONGEST_SUM = 32768  # matrix cores may truncate as they add, and over more terms the bias would show
ADDING_THREADS = 256
L2_RATE, SHARED_RATE = 28, 128  # bytes a clock on one compute unit


def present(target: Target) -> bool:
    return bool(target.features & {"mma", "mfma", "wmma_gfx11", "wmma_gfx12"})


def why_not(problem: Conv, target: Target) -> str | None:
    if not present(target):
        return f"{target.arch} has no matrix cores"
    if problem.dtype is DType.FP32:
        return "the matrix cores take fp16, bf16 and int8"
    if problem.groups > 1 and problem.c * problem.k < 16 * problem.groups**2:
        return "groups this small leave the matrix cores idle"
    return None


def fragment_bytes(target: Target) -> int:
    """The depth of a fragment."""
    return 64 if target.has("mfma") else 32


def fragment_words(target: Target) -> int:
    """The registers that a thread has for a fragment."""
    return 8 if target.has("wmma_gfx11") else 4


def matrix_rate(target: Target, dtype: DType) -> float:
    """Multiply-adds a clock on one compute unit. Hopper and later reach their peak only by other means."""
    share = 0.62 if target.has("tma") else 0.9
    return share * target.fp16_rate / dtype.size


def resident_blocks(target: Target, threads: int, registers: int, shared_bytes: int) -> int:
    """How many fit on a compute unit. NVIDIA keeps 1 KiB for each; AMD has at least twice the registers."""
    reserve, file = (1024, REGISTER_FILE) if target.has("mma") else (0, 2 * REGISTER_FILE)
    by_size = min(target.shared_per_cu // (shared_bytes + reserve), file // (registers * threads))
    return min(by_size, target.threads_per_cu // threads, 8)


def blocks_to_ask(target: Target, resident: int) -> int:
    """For BOUNDS. NVIDIA's compiler takes all the registers that it may; AMD's saves them unasked."""
    return min(resident, 4) if target.has("mma") else 1


def blend(a: float, b: float, c: float = 0, d: float = 0) -> float:
    """The time of things that overlap, though not perfectly."""
    return cbrt(a * a * a + b * b * b + c * c * c + d * d * d)


def slices(splits: int) -> int:
    """The threads that share one sum in kernels/conv/partial_sums.h, so that each adds up to 8 parts."""
    return min(1 << (splits // 8).bit_length(), 32)


def adding(
    build: Build, kernel: str, pieces: int, splits: int, size: int, args: tuple[Argument, ...]
) -> Launch:
    """The launch of a kernel that calls add_partial_sums."""
    blocks = pieces * ceil_div(size * slices(splits), 4 * ADDING_THREADS)
    return Launch(build, kernel, (blocks, 1, 1), ADDING_THREADS, args, early=True)
