"""Run a PyTorch model's convolutions and batch norms on finfarm's kernels.

with finfarm.torch.collect(model) as problems:
    step()
finfarm.tune(*problems, baseline=True)
finfarm.torch.apply(model)
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import nn

from finfarm.core import RefusedError
from finfarm.torch import winners
from finfarm.torch.layers import BATCH_NORMS, CONVOLUTIONS

__all__ = ["apply", "collect", "remove"]


@contextmanager
def collect(model: nn.Module) -> Iterator[list[str]]:
    """A list that gets a driver command for each pass of each layer that runs inside the block."""
    before, swapped = winners.table, _swap(model, CONVOLUTIONS | BATCH_NORMS)
    winners.table = recorder = winners.Recorder()
    try:
        yield recorder.commands
    finally:
        winners.table = before
        for layer, original in swapped:
            layer.__class__ = original


def apply(
    model: nn.Module,
    *,
    db: str | os.PathLike[str] | None = None,
    bundle: str | os.PathLike[str] | None = None,
    batch_norm: bool = True,
) -> None:
    """Make the model's layers use the winners in a database or a bundle. Its parameters are not touched."""
    if db is not None and bundle is not None:
        raise RefusedError("give a database or a bundle, not both")
    winners.table = winners.table.adding(
        winners.Database(db) if bundle is None else winners.File(Path(bundle))
    )
    remove(model)
    _swap(model, CONVOLUTIONS | BATCH_NORMS if batch_norm else CONVOLUTIONS)


def remove(model: nn.Module) -> None:
    """Give the layers back to PyTorch."""
    _swap(model, {ours: theirs for theirs, ours in (CONVOLUTIONS | BATCH_NORMS).items()})


def _swap(model: nn.Module, classes: dict[type, type]) -> list[tuple[nn.Module, type]]:
    """Subclasses are left alone, since they may compute something else."""
    found = [(layer, type(layer)) for layer in model.modules() if type(layer) in classes]
    for layer, original in found:
        layer.__class__ = classes[original]
    return list(found)
