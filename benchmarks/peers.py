"""Time finfarm's kernel and PyTorch's on one problem, all in the same way."""

from collections.abc import Callable
from functools import partial
from math import ceil
from statistics import median
from warnings import warn

import torch

from finfarm.core import Problem, Role
from finfarm.core.plan import WORKSPACE
from finfarm.operations.batchnorm import vendor as batchnorm_vendor
from finfarm.operations.batchnorm.problem import BatchNorm
from finfarm.operations.conv.problem import Conv
from finfarm.operations.epilogue import Activation
from finfarm.operations.groupnorm import vendor as groupnorm_vendor
from finfarm.operations.groupnorm.problem import GroupNorm
from finfarm.operations.vendor import Tensors, add_and_activate
from finfarm.runtime.program import Program
from finfarm.tuning import vendor

COLD_BYTES = 200e6
REPLAYS = 7
DEVICE = "cuda"
NORMS = {BatchNorm: batchnorm_vendor, GroupNorm: groupnorm_vendor}

Contender = Callable[[Tensors], Tensors]

torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def tensors(problem: Problem) -> dict[str, torch.Tensor]:
    """A backward pass through an activation also gets that one's input, which a model would have kept."""
    made = {t.name: vendor.empty(t, DEVICE) for t in problem.tensors}
    for name, tensor in made.items():
        tensor.uniform_(0.5, 1.5) if name in ("running_var", "saved_inv_std") else tensor.normal_()
    if _goes_back_through_activation(problem):
        normalised = NORMS[type(problem)].normalise(problem, made)
        made["activation_input"] = normalised + made.get("residual", 0)
    return made


def _goes_back_through_activation(p: Problem) -> bool:
    return type(p) in NORMS and bool(p.epilogue.activation) and any(t.name == "dy" for t in p.tensors)


def peers(problem: Problem) -> dict[str, Contender]:
    """Those whose names start with "inductor" are torch.compile's, and the others eager."""
    torch.compiler.reset()
    eager = partial(vendor.compute, problem)
    if isinstance(problem, Conv):
        torch.backends.cudnn.allow_tf32 = problem.tf32
        return {"torch": eager, **_fused_conv_peers(problem)}
    if isinstance(problem, BatchNorm):
        native = partial(batchnorm_vendor.compute, problem, library=False)
        return {"cudnn": eager, "native": native, **_compiled_norm(problem, native)}
    if isinstance(problem, GroupNorm):
        return {"torch": eager, **_compiled_norm(problem, partial(groupnorm_vendor.compute, problem))}
    return {"torch": eager}


def _compile(function: Contender) -> Contender:
    return torch.compile(function, dynamic=False, fullgraph=True)


def _compiled_norm(p: Problem, compute: Contender) -> dict[str, Contender]:
    """torch.compile may read an activation's input or compute it again, so both are timed."""
    written = [t.name for t in p.tensors if t.role is Role.OUT]

    def outputs(given: Tensors) -> Tensors:
        found = compute(given)
        return {name: found[name] for name in written}

    def recomputing(given: Tensors) -> Tensors:
        return outputs({name: tensor for name, tensor in given.items() if name != "activation_input"})

    # With a residual, computing it again reads as much as reading it does.
    if _goes_back_through_activation(p) and not p.epilogue.add:
        return {"inductor": _compile(outputs), "inductor-recomputing": _compile(recomputing)}
    return {"inductor": _compile(outputs)}


def _fused_conv_peers(p: Conv) -> dict[str, Contender]:
    window = (p.stride, p.pad, p.dilation)

    def expression(given: Tensors) -> Tensors:
        convolve = torch.conv2d if p.dims == 2 else torch.conv3d
        w = given["w"]
        if p.epilogue.scale:
            w = (w * given["scale"].view(-1, *[1] * (w.ndim - 1))).to(w.dtype)
        y = convolve(given["x"], w, given.get("bias"), *window, p.groups)
        return {"y": add_and_activate(p.epilogue, y, given)}

    def cudnn(given: Tensors) -> Tensors:
        x, w, rest = given["x"], given["w"], (given.get("bias"), *window, p.groups)
        if p.epilogue.add:
            return {"y": torch.cudnn_convolution_add_relu(x, w, given["residual"], 1, *rest)}
        return {"y": torch.cudnn_convolution_relu(x, w, *rest)}

    found = {"inductor": _compile(expression)} if p.epilogue else {}
    has_fused_call = p.epilogue.activation is Activation.RELU and not p.epilogue.scale
    return found | ({"cudnn-fused": cudnn} if has_fused_call else {})


def compiled_peers(problem: Problem) -> list[Contender]:
    return [peer for name, peer in peers(problem).items() if name.startswith("inductor")]


def warm_compile_cache(problem: Problem) -> None:
    """torch.compile is slow, so other processes do it first. What they time on a shared GPU is not kept."""
    torch._inductor.config.autotune_local_cache = False
    torch._inductor.config.compile_threads = 1
    for peer in compiled_peers(problem):
        peer(tensors(problem))
    torch.cuda.empty_cache()


def ours(problem: Problem, program: Program) -> Contender:
    workspace = torch.empty(program.plan.workspace, dtype=torch.uint8, device="cuda")

    def launch(given: Tensors) -> Tensors:
        addresses = {t.name: given[t.name].data_ptr() for t in problem.tensors}
        program(
            {**addresses, WORKSPACE: workspace.data_ptr()}, stream=torch.cuda.current_stream().cuda_stream
        )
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
            message = f"{name} computes something else on {problem.key}"
            if "inductor" not in name:
                raise AssertionError(message)
            warn(
                f"{message}; it is timed all the same", stacklevel=2
            )  # the eager peers confirm finfarm's result
        graphs[name] = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            graphs[name].capture_begin()
            kept.append([contender(each) for each in sets])  # so that everyone's outputs rotate too
            graphs[name].capture_end()
    rounds = [{name: elapsed_us(graph.replay) for name, graph in graphs.items()} for _ in range(REPLAYS)]
    return {name: median(times[name] for times in rounds) / len(sets) for name in graphs}


def ceilings() -> tuple[float, dict[tuple[int, bool], float]]:
    """The card's copy rate in bytes a microsecond, and its matrix-product FLOPs a microsecond.

    The latter are by element size and whether TF32 is allowed.
    """
    source, copy = (torch.randn(2**29, device="cuda") for _ in range(2))
    bandwidth = 2 * source.nbytes / median(elapsed_us(lambda: copy.copy_(source)) for _ in range(3))
    rates = {}
    for dtype, tf32 in ((torch.float32, True), (torch.float32, False), (torch.float16, False)):
        torch.backends.cuda.matmul.allow_tf32 = tf32
        square = torch.randn(8192, 8192, device="cuda", dtype=dtype)
        fastest = min(elapsed_us(partial(torch.mm, square, square)) for _ in range(3))
        rates[dtype.itemsize, tf32] = 2 * 8192**3 / fastest
    return bandwidth, rates
