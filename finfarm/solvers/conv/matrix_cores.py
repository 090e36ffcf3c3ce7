"""What the solvers that use kernels/matrix/tile.h know about a target."""

from collections import Counter
from collections.abc import Iterable

from finfarm.problems import Conv, DType, Target
from finfarm.solvers.base import Params

BYTES_A_CLOCK = 13
LATENCY = 1200


def shortlist(estimates: Iterable[tuple[float, Params]], family: tuple[str, ...]) -> list[Params]:
    seen: Counter[tuple[int, ...]] = Counter()
    ranked = []
    for time, params in sorted(estimates, key=lambda estimate: estimate[0]):
        seen[key := tuple(params[name] for name in family)] += 1
        ranked.append((time * (1 + seen[key] / 10), params))
    return [params for _, params in sorted(ranked, key=lambda estimate: estimate[0])[:20]]


def why_no_matrix_cores(problem: Conv, target: Target) -> str | None:
    if not target.features & {"mma", "mfma", "wmma_gfx11", "wmma_gfx12"}:
        return f"{target.arch} has no matrix cores"
    if problem.dtype is DType.FP32:
        return "the matrix cores take fp16, bf16 and int8"
    return None


def fragment_bytes(target: Target) -> int:
    """The depth of a fragment."""
    return 64 if target.has("mfma") else 32


def matrix_rate(target: Target, dtype: DType) -> float:
    """Multiply-adds a clock on one compute unit. Hopper and later reach their peak only with other instructions."""
    share = 0.62 if target.has("tma") else 0.9
    return share * target.fp16_rate / dtype.size


def register_file(target: Target) -> int:
    """The 4-byte registers of one compute unit that any chip of the target's kind has."""
    return 65536 if target.has("mma") else 131072
