"""Random problems for sweeps."""

from random import Random

from finfarm.core.tensor import FLOATS
from finfarm.operations.batchnorm.problem import BatchNorm, Phase
from finfarm.operations.epilogue import Activation, Epilogue


def random_batchnorm(random: Random, scale: int = 1) -> BatchNorm:
    pick = random.choice
    phase = pick(list(Phase))
    return BatchNorm(
        phase,
        pick(FLOATS),
        n=pick([1, 2, 3, 8, 17]) * random.randint(1, scale),
        c=pick([1, 3, 8, 12, 32, 40, 67]) * random.randint(1, scale),
        image=tuple(
            pick([1, 2, 4, 7, 8, 13]) * random.randint(1, min(scale, 2)) for _ in range(pick([2, 2, 3]))
        ),
        spatial=random.random() < 0.8,
        channels_last=pick([False, True]),
        saved=phase is not Phase.INFERENCE and pick([False, True]),
        running=phase is Phase.TRAINING and pick([False, True]),
        epilogue=Epilogue(
            add=random.random() < 0.3, activation=pick([*[None] * 5, Activation.RELU, *Activation])
        ),
    )
