"""Sorts configurations by estimated time, so that the search tries the likely winners first."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from operator import itemgetter

from finfarm.core import Target
from finfarm.operations.conv.problem import Conv
from finfarm.solvers.base import Params, Solver, ceil_div, round_up

# Of one compute unit of a typical recent GPU.
BYTES_PER_CLOCK = 13
LATENCY = 1200  # clocks until a load from memory arrives
REGISTER_FILE = 65536

MAX_CONFIGURATIONS = 96
SPILL_PENALTY = 1.5  # multiplies the estimate of a configuration that may spill
FAMILY_PENALTY = 0.1  # added for each better-ranked configuration of the same family


def is_amd(target: Target) -> bool:
    """True too where the CPU imitates the chip, which changes its platform."""
    return target.arch.startswith("gfx")


def first_applicable(problem: Conv, target: Target, *solvers: Solver[Conv]) -> str | None:
    """The name of the first of these solvers that applies. Used to decline when a faster solver applies."""
    return next((solver.name for solver in solvers if solver.why_not(problem, target) is None), None)


def clocks_for_blocks(blocks: int, resident: int, clocks: Callable[[int], float]) -> float:
    """A compute unit's time for `blocks` blocks, `resident` at a time. `clocks(n)` is the time of n at once."""
    full, rest = divmod(blocks, resident)
    return full * clocks(resident) + (clocks(rest) if rest else 0)


def issue_clocks(threads: int) -> float:
    """The clocks that a compute unit needs to issue one instruction for each thread. The minimum is two."""
    waves = threads / 128  # of each scheduler
    return max(waves, 2) * (1 + 0.15 / max(waves, 2))


def max_resident_threads(registers: int) -> int:
    """On one compute unit. Registers are allocated in multiples of 8, from one file for each of 4 schedulers."""
    return REGISTER_FILE // round_up(registers, 8) // 128 * 128


def balanced_length(total: int, longest: int) -> int:
    """The piece length, at most `longest`, that splits `total` into the fewest and most equal pieces."""
    return ceil_div(total, ceil_div(total, longest))


def balanced_lengths(total: int, limits: tuple[int, ...], step: int = 1) -> list[int]:
    """The balanced length for each limit, rounded up to a multiple of `step`."""
    return sorted({round_up(balanced_length(total, longest), step) for longest in limits})


def shortlist(estimates: Iterable[tuple[float, Params]], family: tuple[str, ...]) -> list[Params]:
    """The best configurations. Those with equal `family` parameters share estimation errors, so are spread out."""
    seen: dict[object, int] = defaultdict(int)
    family_of, penalized = itemgetter(*family), []
    for time, params in sorted(estimates, key=itemgetter(0)):
        key = family_of(params)
        penalized.append((time * (1 + FAMILY_PENALTY * seen[key]), params))
        seen[key] += 1
    return [params for _, params in sorted(penalized, key=itemgetter(0))[:MAX_CONFIGURATIONS]]
