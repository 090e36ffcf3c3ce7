"""Every private name of PyTorch's that finfarm uses, checked on 2.11 and 2.13. Importing this imports torch.

Dynamo and Inductor take seconds to load, so they are imported where they are used.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensor

__all__ = ["FakeTensor", "suggest_memory_format"]

F = TypeVar("F", bound=Callable[..., Any])

# Memory and streams


def allocator(device: torch.device) -> Any:
    """From a shape, strides and a type to a tensor. It is the one of compiled graphs, which skips the dispatcher."""
    guards: Any = torch._C._dynamo.guards
    return guards._empty_strided_cpu if device.type == "cpu" else guards._empty_strided_cuda


def stream_getter(index: int) -> Callable[[], int]:
    return partial(torch._C._cuda_getCurrentRawStream, index)


def device_getter() -> Callable[[], int]:
    return torch._C._cuda_getDevice


def storage_at(address: int, device: torch.device, nbytes: int) -> Any:
    return torch._C._construct_storage_from_data_pointer(address, device, nbytes)


def storage_id(tensor: Tensor) -> int:
    """The same for a tensor and its views, even if they are fake."""
    return int(tensor.untyped_storage()._cdata)


# PyTorch's own choices


def batch_norm_backend(x: Tensor, scale: Tensor, training: bool, epsilon: float) -> str:
    return str(torch._C._select_batch_norm_backend(x, *[scale] * 4, training, epsilon).name)


def convolution_format(x: Tensor, w: Tensor, window: Sequence[Any]) -> torch.memory_format:
    """That of the results of a 2D or 3D convolution. Raises PyTorch's error if the call is wrong."""
    backend = torch._C._select_conv_backend(x, w, None, *window)
    return torch._C._conv_determine_backend_memory_format(x, w, backend)


# Operators and autograd

FOREACH_COPY_ = torch.ops.aten._foreach_copy_.default
FOREACH_COPY = torch.ops.aten._foreach_copy.default
FOREACH_ADD_ = torch._foreach_add_


def operator_name(op: Any) -> tuple[str, str]:
    """Such as aten::sum, and its overload."""
    return op._schema.name, op._schema.overload_name


def result_count(op: Any) -> int:
    return len(op._schema.returns)


def unregister(library: torch.library.Library) -> None:
    library._destroy()  # type: ignore[no-untyped-call]


def newest_node_number() -> int:
    """Of the last autograd node that this thread made."""
    return torch._C._autograd._get_sequence_nr() - 1


def running_node_number() -> int | None:
    """Of the autograd node whose backward pass this thread is in."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


# Dynamo and Inductor


def size_hint(size: int | torch.SymInt) -> int | None:
    """A size in the call that is being compiled, with no guard on it. None if it depends on data."""
    return size if isinstance(size, int) else size.node.hint


def constant_while_tracing(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without loading Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def tracing_backend() -> str | None:
    """The name of the backend that Dynamo is tracing for."""
    tracer = import_module("torch._dynamo.symbolic_convert").InstructionTranslator.current_tx()
    return getattr(tracer.output.compiler_fn, "_compiler_name", None)


def is_checkpoint(target: object) -> bool:
    """Whether a node's target runs a subgraph under activation checkpointing."""
    return getattr(target, "__name__", None) == "tag_activation_checkpoint"


def starts_transform(target: object) -> bool:
    """Whether a node's target enters one of `torch.func`'s transforms, or forward-mode differentiation."""
    return getattr(target, "__name__", "").endswith(("_increment_nesting", "_enter_dual_level"))


def is_native_functional(target: object) -> bool:
    """Whether it is one of the functions in `torch.nn.functional` that are written in C++."""
    return getattr(target, "__module__", None) == "torch._C._nn"


def inductor_settings(mode: str | None) -> dict[str, Any]:
    """All of Inductor's options, under one of `torch.compile`'s modes."""
    inductor = import_module("torch._inductor")
    return {**inductor.config.get_config_copy(), **inductor.list_mode_options(mode or "default")}


def compile_with_inductor(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], mode: str | None, options: Mapping[str, Any]
) -> Callable[..., Any]:
    inductor = import_module("torch._inductor")
    patches = {**inductor.list_mode_options(mode or "default"), **options}
    compiled: Callable[..., Any] = inductor.compile(graph, inputs, patches)
    return compiled


def share_inputs(operators: Iterable[Any]) -> None:
    """Have Inductor store an input of these once, and not compute it again for each of its users."""
    for op in operators:
        import_module("torch._inductor.lowering").add_needs_realized_inputs(op)


def reset_cuda_graphs() -> None:
    import_module("torch._inductor.cudagraph_trees").reset_cudagraph_trees()
