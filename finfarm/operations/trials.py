"""Test data for one problem, and the checks of what a kernel makes of it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic

from finfarm.core.operation import P
from finfarm.core.plan import Build
from finfarm.operations.buffers import Check, DeviceBuffers


@dataclass(frozen=True)
class Trial:
    """One set of inputs on the device, and how to check each output that they should give."""

    name: str
    inputs: Mapping[str, int]
    checks: Mapping[str, Check]


@dataclass(frozen=True)
class Trials(ABC, Generic[P]):
    """An operation's way of making trials."""

    problem: P

    @property
    def builds(self) -> tuple[Build, ...]:
        """The kernels that `make` and its checks launch, besides those of DeviceBuffers."""
        return ()

    @property
    @abstractmethod
    def footprint(self) -> int:
        """The bytes that the trials take on the device."""

    @abstractmethod
    def make(self, buffers: DeviceBuffers) -> list[Trial]:
        """The first has ordinary values, and is also what kernels are timed on."""
