"""The operators that the backend puts into compiled graphs. They are not public.

An operator names a computation, never a kernel: the winner is looked up when the graph runs, so nothing that
Inductor caches can go stale.
"""

from collections.abc import Callable
from typing import Any

import torch

NAMESPACE = "finfarm_compiled"
ACTIVATION = "str activation, float slope"  # "" is none, and only leaky_relu has a slope
PLACE = "bool last, str layer, bool strict"  # channels-last or not, and how to report a miss

_LIBRARY: Any = torch.library.Library(NAMESPACE, "DEF")  # type: ignore[no-untyped-call]


def define(schema: str, in_pytorch: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """`in_pytorch` runs the calls that have no winner."""
    name = _LIBRARY.define(schema, tags=[torch.Tag.needs_exact_strides])
    _LIBRARY.impl(name, in_pytorch, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_LIBRARY)
    return getattr(getattr(torch.ops, NAMESPACE), name).default
