"""What the operations' PyTorch calls share. Importing this imports torch."""

from collections.abc import Mapping

import torch
from torch.nn import functional

from finfarm.operations.epilogue import Epilogue

Tensors = Mapping[str, torch.Tensor]


def add_and_activate(epilogue: Epilogue, value: torch.Tensor, tensors: Tensors) -> torch.Tensor:
    value = value + tensors["residual"] if epilogue.add else value
    return getattr(functional, epilogue.activation)(value) if epilogue.activation else value
