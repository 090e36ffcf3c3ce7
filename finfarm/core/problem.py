"""What every problem says about itself, whatever its operation."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from finfarm.core.tensor import Tensor


class Problem(ABC):
    """One operation with all its sizes, types and layouts. Each subclass is a frozen dataclass."""

    @property
    @abstractmethod
    def key(self) -> str:
        """The problem's name in a database. Two problems have the same key only if they are equal."""

    @property
    @abstractmethod
    def tensors(self) -> tuple[Tensor, ...]:
        """All that is read or written. The first one's type sets the peak rate of the arithmetic."""

    @property
    def scalars(self) -> Mapping[str, float]:
        """The floats that a caller may give at run time, with their defaults."""
        return {}

    @property
    def flops(self) -> int:
        return 0

    @property
    def traffic(self) -> int:
        """The fewest bytes that must move."""
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def additions(self) -> frozenset[str]:
        """The options in use that a solver must list in its `supports`, such as "epilogue"."""
        return frozenset()
