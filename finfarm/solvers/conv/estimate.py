"""Ordering configurations by a rough estimate of their time, so that a search meets the winners early."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from operator import itemgetter

from finfarm.core import Target
from finfarm.operations.conv.problem import Conv
from finfarm.solvers.base import Params, Solver, ceil_div, round_up

# Of one compute unit of a typical recent GPU.
BYTES_A_CLOCK = 13
LATENCY = 1200  # clocks until a load from memory arrives
REGISTER_FILE = 65536

LONGEST = 96
SPILLING = 1.5  # how far back a configuration is put that may spill
DOUBT = 0.1  # how far apart two estimates must be to be believed


def first_applying(problem: Conv, target: Target, *rivals: Solver[Conv]) -> str | None:
    """The name of a rival that takes the problem. A sure loser spares the search by declining."""
    return next((rival.name for rival in rivals if rival.why_not(problem, target) is None), None)


def in_rounds(blocks: int, resident: int, clocks: Callable[[int], float]) -> float:
    """The time for a compute unit's blocks, given that of so many side by side. A last few run alone."""
    full, rest = divmod(blocks, resident)
    return full * clocks(resident) + (clocks(rest) if rest else 0)


def issuing(threads: int) -> float:
    """The clocks until each of a compute unit's threads has issued an instruction. A lone wave takes two."""
    waves = threads / 128  # of each scheduler
    return max(waves, 2) * (1 + 0.15 / max(waves, 2))


def threads_with(registers: int) -> int:
    """How many a compute unit holds. Registers come in eights, and its four schedulers have a quarter each."""
    return REGISTER_FILE // round_up(registers, 8) // 128 * 128


def even_part(total: int, longest: int) -> int:
    """The length that cuts `total` into the fewest pieces, as evenly as it can."""
    return ceil_div(total, ceil_div(total, longest))


def even_lengths(total: int, limits: tuple[int, ...], step: int = 1) -> list[int]:
    """The even part for each limit, as a multiple of `step`."""
    return sorted({round_up(even_part(total, longest), step) for longest in limits})


def shortlist(estimates: Iterable[tuple[float, Params]], family: tuple[str, ...]) -> list[Params]:
    """The best few. Those that agree in `family` are misjudged together, so each further one is put back."""
    seen: dict[object, int] = defaultdict(int)
    family_of, handicapped = itemgetter(*family), []
    for time, params in sorted(estimates, key=itemgetter(0)):
        key = family_of(params)
        handicapped.append((time * (1 + DOUBT * seen[key]), params))
        seen[key] += 1
    return [params for _, params in sorted(handicapped, key=itemgetter(0))[:LONGEST]]
