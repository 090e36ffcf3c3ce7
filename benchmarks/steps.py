"""Time whole steps of models, all in the same way."""

import time
from collections.abc import Callable
from statistics import median

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUNDS, ROUND_SECONDS = 7, 0.06
LOSS_SCALE = 256.0

Step = Callable[[], object]


def card() -> str:
    return torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"


def captured(step: Step) -> Step:
    """The step as a CUDA graph."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph.replay


def race(steps: dict[str, Step]) -> dict[str, float]:
    """Wall milliseconds a step: the median of interleaved rounds."""

    def sample(step: Step, count: int) -> float:
        step()
        torch.get_device_module(DEVICE).synchronize()
        began = time.perf_counter()
        for _ in range(count):
            step()
        torch.get_device_module(DEVICE).synchronize()
        return (time.perf_counter() - began) / count

    count = max(4, round(ROUND_SECONDS / max(sample(step, 1) for step in steps.values())))
    rounds = [{name: sample(step, count) for name, step in steps.items()} for _ in range(ROUNDS)]
    return {name: 1e3 * median(times[name] for times in rounds) for name in steps}
