"""Run a PyTorch model's convolutions and norms on finfarm's kernels.

Compiled, it takes one line: `torch.compile(model, backend="finfarm")`. In eager mode:

with finfarm.torch.collect(model) as problems:
    step()
finfarm.tune(*problems, baseline=True)
finfarm.torch.apply(model)
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from finfarm.torch import hooks, router, winners
from finfarm.torch.coverage import Coverage, complain, ledger

__all__ = ["apply", "collect", "remove", "report"]


@contextmanager
def collect(model: nn.Module) -> Iterator[list[str]]:
    """A list that gets a driver command for each pass of each layer that runs inside the block."""
    routing = router.routing()
    before, changed = routing.recording, hooks.add(model, norms=True, strict=False)
    commands: list[str] = []
    routing.recording = commands
    routing.forget()
    try:
        yield commands
    finally:
        routing.recording = before
        routing.forget()
        for module in changed:
            hooks.remove(module)


def apply(
    model: nn.Module,
    *,
    db: str | os.PathLike[str] | None = None,
    bundle: str | os.PathLike[str] | None = None,
    batch_norm: bool = True,
    strict: bool = False,
) -> None:
    """Make the model use the winners in a database or a bundle. Its parameters are not touched.

    `batch_norm=False` leaves all norms to PyTorch. `strict` raises RefusedError where there would be a warning.
    """
    router.use(winners.source(db, bundle))
    router.routing()  # a compiled model runs no hook that would start it
    ledger.coverage(clear=True)
    remove(model)
    if not hooks.add(model, batch_norm, strict):
        complain("a TorchScript model takes no hooks, so no finfarm kernel will run", strict)


def remove(model: nn.Module) -> None:
    """Give the model back to PyTorch."""
    for module in model.modules():
        hooks.remove(module)


def report(*, clear: bool = False) -> Coverage:
    """Whose kernel has run each pass of each layer, since the last `apply` or `clear`."""
    return ledger.coverage(clear)
