"""Random problems for sweeps."""

from random import Random

from finfarm.core.tensor import FLOATS
from finfarm.operations.epilogue import Activation, Epilogue
from finfarm.operations.groupnorm.problem import GroupNorm


def random_groupnorm(random: Random, scale: int = 1) -> GroupNorm:
    pick = random.choice
    group_size = pick([1, 1, 2, 3, 4, 8, 10, 16, 67, 72]) * random.randint(1, scale)
    groups = pick([1, 2, 3, 8, 32] if group_size < 64 else [1, 2])
    return GroupNorm(
        pick(FLOATS),
        n=pick([1, 1, 2, 3, 5]) * random.randint(1, scale),
        c=groups * group_size,
        image=tuple(
            pick([1, 2, 4, 7, 8, 13]) * random.randint(1, min(scale, 3)) for _ in range(pick([2, 2, 3]))
        ),
        groups=groups,
        backward=pick([False, True]),
        affine=random.random() < 0.8,
        channels_last=pick([False, True]),
        epilogue=Epilogue(add=random.random() < 0.3, activation=pick([None, None, None, *Activation])),
    )
