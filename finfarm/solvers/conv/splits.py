"""Finishing a sum that blocks have split among themselves, in a fixed order."""

from math import gcd

from finfarm.backends.plan import Buffer, Build, Launch
from finfarm.problems import DType, Target, Tensor
from finfarm.solvers.base import ceil_div

THREADS = 256


def sum_splits(partials: Buffer, splits: int, out: Tensor, target: Target) -> Launch:
    """Add `splits` copies of `out`, of 4-byte elements, that lie one after the other at `partials`."""
    vec = gcd(out.size, 4)
    vectors = out.size // vec
    team = 1
    while team < 32 and 4 * team <= splits and vectors * team < 2 * THREADS * target.num_cu:
        team *= 2
    lanes = THREADS // team
    defines: dict[str, int | str] = {
        "Sum": "int" if out.dtype is DType.INT32 else "float",
        "Out": out.dtype.ctype,
        "SIZE": out.size,
        "SPLITS": splits,
        "VEC": vec,
        "LANES": lanes,
        "TEAM": team,
    }
    build = Build.of("conv/sum_splits.hip", defines)
    return Launch(
        build, "sum_splits", (ceil_div(vectors, lanes), 1, 1), THREADS, (partials, Buffer(out.name))
    )
