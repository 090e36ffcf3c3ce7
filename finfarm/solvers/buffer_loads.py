"""When a kernel that includes buffer.h may use AMD's buffer loads."""

from finfarm.core import Target, Tensor

MAX_BYTES = 2**31 - 16


def buffer_loads(target: Target, *inputs: Tensor) -> bool:
    """The value of BUFFER_LOADS for a kernel that reads these tensors."""
    return target.has("buffer_load") and all(tensor.nbytes <= MAX_BYTES for tensor in inputs)
