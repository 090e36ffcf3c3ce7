"""The memory that a kernel under test sees: each buffer between guard zones, and those between unmapped pages."""

from contextlib import ExitStack
from enum import Enum

from finfarm.operations.buffers import DeviceBuffers

GUARD = 16384  # bytes
BOUNDARY = 256  # what allocators align to


class Placement(Enum):
    ALIGNED = ""
    OFFSET = "buffers aligned no more than promised"
    AT_END = "unmapped memory after each buffer"
    AT_START = "unmapped memory before each buffer"


class GuardedBuffer:
    """Room for up to `capacity` bytes. `address` is where `place` last put them."""

    def __init__(self, buffers: DeviceBuffers, capacity: int, number: int) -> None:
        self.capacity, self._buffers, self._number = capacity, buffers, number
        self._mapping = ExitStack()
        mapped = buffers.device.fenced(capacity + 2 * (GUARD + BOUNDARY))
        self._start, size = self._mapping.enter_context(mapped)
        self._end = self._start + size
        self.aligned = self.address = self._start + GUARD
        self._zones: tuple[int, int, int, int] | None = None

    def place(self, nbytes: int, placement: Placement, alignment: int) -> None:
        """The offset is an odd multiple of the alignment, and differs from one buffer to the next."""
        self.address = {
            Placement.ALIGNED: self.aligned,
            Placement.OFFSET: self.aligned + (2 * self._number + 1) * alignment % BOUNDARY,
            Placement.AT_END: (self._end - nbytes) // alignment * alignment,
            Placement.AT_START: self._start,
        }[placement]
        before, after = self.address - self._start, self._end - self.address - nbytes
        zones = (self.address, nbytes, min(before, GUARD), min(after, GUARD))
        if zones != self._zones:
            self._zones = zones
            self._buffers.launch("write_guards", GUARD // 16, *zones)

    def forget_guards(self) -> None:
        """The next `place` writes them again."""
        self._zones = None

    def check_guards(self, report: int) -> None:
        assert self._zones
        self._buffers.launch("check_guards", GUARD // 16, report, *self._zones)

    def close(self) -> None:
        self._mapping.close()
