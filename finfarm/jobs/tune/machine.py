"""The cores and the GPUs of this host, as tuners that work side by side."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from finfarm.backends import device_names
from finfarm.core import RefusedError
from finfarm.jobs.tune.tuner import Tuner
from finfarm.tuning.evaluator import Evaluator

CORES_PER_SEARCH = 3


def searches_per_device(tuner: Tuner, devices: int) -> int:
    """Enough that some compile while another uses the GPU. As a device, the CPU has no time to spare."""
    if tuner.evaluator.info.target.platform == "cpu" or tuner.pool.workers == 1:
        return 1
    return 2 + tuner.pool.workers // (CORES_PER_SEARCH * devices)


@contextmanager
def other_gpus(first: Tuner, most: int | None) -> Iterator[list[Tuner]]:
    """Tuners for the further GPUs of the first one's model, whose times are interchangeable with its own.

    With the first they are no more than `most`.
    """

    def same_model(name: str, evaluator: Evaluator) -> bool:
        try:
            return (evaluator.info.target, evaluator.info.name) == (info.target, info.name)
        except RefusedError as error:
            logging.getLogger(__name__).warning("%s is not used: %s", name, error)
            return False

    info = first.evaluator.info
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        names = [] if most in (0, 1) else device_names()[1:most]
        evaluators = [stack.enter_context(Evaluator(name)) for name in names]
        usable = threads.map(same_model, names, evaluators)
        yield [replace(first, evaluator=each) for each, same in zip(evaluators, usable, strict=True) if same]
