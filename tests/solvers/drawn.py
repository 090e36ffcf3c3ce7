"""Seeded random problems of every operation, drawn once for all solvers."""

from collections import defaultdict
from functools import cache
from math import prod
from random import Random

from finfarm.core.registry import operation_of, operations
from finfarm.solvers import why_not
from finfarm.tuning.sweep import MAX_FLOPS

DRAWS = {"convolution": 12_000}  # its specialists take few of the random shapes


def variant(p):
    """The operation, the pass, the type and the first tensor's layout. Epilogues and TF32 come up at random."""
    first = p.tensors[0]
    return *operation_of(p).family(p).split("-")[:2], first.dtype, first.channels_last


@cache
def problems():
    """Small random problems, by variant. Few taps keep the unrolled kernels quick to compile."""
    random, found = Random(0), defaultdict(list)
    for name, operation in operations().items():
        for p in filter(None, (operation.random_problem(random, 1) for _ in range(DRAWS.get(name, 500)))):
            if p.flops <= MAX_FLOPS and prod(getattr(p, "filter", ())) <= 27:
                found[variant(p)].append(p)
    return found


def takes_any(solver, target):
    return any(why_not(solver, p, target) is None for alike in problems().values() for p in alike)
