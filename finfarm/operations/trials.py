"""Test data for one problem, and the checks of what a kernel makes of it.

An operation supplies values and what they should give. The verifier adds the hazards that are the same for all:
guard zones, unmapped pages, odd alignment, garbage in the outputs and workspace, and state left by an earlier call.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Generic

from finfarm.core import DType
from finfarm.core.operation import P
from finfarm.core.plan import Build
from finfarm.operations.buffers import Check, DeviceBuffers

UNIT_ROUNDOFF = {DType.FP32: 2.0**-24, DType.FP16: 2.0**-11, DType.BF16: 2.0**-8}
U = UNIT_ROUNDOFF[DType.FP32]


class StrayNan(Enum):
    """Whether an output may be NaN or infinite where the reference is finite. The reverse is always wrong."""

    NEVER = "never"
    IF_DECLARED = "if declared"  # by the plan's `spreads_nan`
    ALLOWED = "allowed"


@dataclass(frozen=True)
class Trial:
    """One set of inputs on the device, and how to check each output that they should give."""

    name: str
    inputs: Mapping[str, int]  # kernels get copies
    checks: Mapping[str, Check]
    scalars: Mapping[str, float] = field(default_factory=dict)  # in place of the problem's defaults
    stray_nan: StrayNan = StrayNan.NEVER


TrialMaker = Callable[[DeviceBuffers], Trial]


@dataclass(frozen=True)
class Trials(ABC, Generic[P]):
    """An operation's way of making trials."""

    problem: P

    @property
    def builds(self) -> tuple[Build, ...]:
        """The kernels that the trials and their checks launch, besides those of DeviceBuffers."""
        return ()

    @property
    @abstractmethod
    def footprint(self) -> int:
        """The bytes that the quick trials and one full trial take on the device."""

    @property
    def vendor_gain(self) -> float:
        """The error gain of the vendor's library, which rounds between the steps of a fused problem."""
        return 1.0

    @abstractmethod
    def make(self, buffers: DeviceBuffers) -> list[Trial]:
        """The quick trials, which every candidate and the vendor's library get.

        There are at least two, with different values in every input, and with the default scalars. The first has
        ordinary values, and is also what kernels are timed on.
        """

    def full(self) -> Iterable[TrialMaker]:
        """The further trials of a kernel that may be served. Each is made when needed, and may be freed after."""
        return ()

    def smaller(self) -> Iterable[P]:
        """Problems like this one with tighter bounds, the smallest first.

        A kernel that may be served is also verified on the first that its solver accepts. Each costs a compile.
        """
        return ()
