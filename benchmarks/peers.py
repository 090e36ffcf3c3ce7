"""Time finfarm's kernel and PyTorch's on one problem, all in the same way."""

from collections.abc import Callable
from functools import partial
from math import ceil
from statistics import median

import torch

from finfarm.core import Problem, Role
from finfarm.core.plan import WORKSPACE
from finfarm.operations.batchnorm import vendor as batchnorm_vendor
from finfarm.operations.batchnorm.problem import BatchNorm
from finfarm.operations.vendor import Tensors
from finfarm.runtime.program import Program
from finfarm.tuning import vendor

COLD_BYTES = 200e6
REPLAYS = 7

Contender = Callable[[Tensors], Tensors]

torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def tensors(problem: Problem) -> dict[str, torch.Tensor]:
    made = {t.name: vendor.empty(t, "cuda") for t in problem.tensors}
    for name, tensor in made.items():
        tensor.uniform_(0.5, 1.5) if name in ("running_var", "saved_inv_std") else tensor.normal_()
    return made


def peers(problem: Problem) -> dict[str, Contender]:
    if not isinstance(problem, BatchNorm):
        return {"torch": partial(vendor.compute, problem)}
    own = partial(batchnorm_vendor.compute, problem, library=False)
    torch.compiler.reset()
    return {
        "cudnn": partial(vendor.compute, problem),
        "native": own,
        "inductor": torch.compile(own, dynamic=False, fullgraph=True),
    }


def warm_compile_cache(problem: Problem) -> None:
    """torch.compile is slow, so other processes do it first. What they time on a shared GPU is not kept."""
    torch._inductor.config.autotune_local_cache = False
    torch._inductor.config.compile_threads = 1
    peers(problem)["inductor"](tensors(problem))
    torch.cuda.empty_cache()


def ours(problem: Problem, program: Program) -> Contender:
    workspace = torch.empty(program.plan.workspace, dtype=torch.uint8, device="cuda")

    def launch(given: Tensors) -> Tensors:
        addresses = {name: tensor.data_ptr() for name, tensor in {**given, WORKSPACE: workspace}.items()}
        program(addresses, stream=torch.cuda.current_stream().cuda_stream)
        return {t.name: given[t.name] for t in problem.tensors if t.role is Role.OUT}

    return launch


def elapsed_us(work: Callable[[], object]) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()  # keeps the device busy while the timed one is submitted
    start.record()
    work()
    stop.record()
    stop.synchronize()
    return 1e3 * start.elapsed_time(stop)


def race(problem: Problem, contenders: dict[str, Contender]) -> dict[str, float]:
    """Microseconds for each: the median of interleaved replays of a graph that walks over 4 to 64 input sets."""
    read = sum(t.nbytes for t in problem.tensors if t.role is Role.IN)
    sets = [tensors(problem) for _ in range(min(max(ceil(COLD_BYTES / read), 4), 64))]
    graphs, kept, first = {}, [], None
    for name, contender in contenders.items():
        result = next(iter(contender(sets[0]).values())).float()
        first = result.clone() if first is None else first
        if not (result - first).norm() < 0.02 * first.norm():
            raise AssertionError(f"{name} computes something else on {problem.key}")
        graphs[name] = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            graphs[name].capture_begin()
            kept.append([contender(each) for each in sets])  # so that everyone's outputs rotate too
            graphs[name].capture_end()
    rounds = [{name: elapsed_us(graph.replay) for name, graph in graphs.items()} for _ in range(REPLAYS)]
    return {name: median(times[name] for times in rounds) / len(sets) for name in graphs}


def ceilings() -> tuple[float, dict[int, float]]:
    """The card's copy rate in bytes a microsecond, and its matrix-product FLOPs a microsecond by element size."""
    source, copy = (torch.randn(2**29, device="cuda") for _ in range(2))
    bandwidth = 2 * source.nbytes / median(elapsed_us(lambda: copy.copy_(source)) for _ in range(3))
    rates = {}
    for dtype in (torch.float16, torch.float32):
        square = torch.randn(8192, 8192, device="cuda", dtype=dtype)
        rates[dtype.itemsize] = (
            2 * 8192**3 / min(elapsed_us(partial(torch.mm, square, square)) for _ in range(3))
        )
    return bandwidth, rates
