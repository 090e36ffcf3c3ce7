"""What ran on whose kernels: the report, and the warning when that is less than a user expects."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from threading import RLock

from finfarm.core import RefusedError

NOT_TUNED = "not tuned"
LITTLE = 0.5  # a smaller share of the FLOPs gets a warning


@dataclass(frozen=True)
class Row:
    """One pass of one layer. It ran on `solver`'s kernel, or else on PyTorch's for the `reason` given."""

    layer: str
    problem: str  # a driver command, or a description of a call that has none
    flops: int  # of one call
    calls: int
    solver: str | None
    reason: str | None
    time_ms: float | None  # of the winner, when it was tuned
    vendor_ms: float | None

    @property
    def gain(self) -> float | None:
        """The vendor's time over the winner's, if it was tuned with a baseline."""
        return self.vendor_ms / self.time_ms if self.vendor_ms and self.time_ms else None


@dataclass(frozen=True)
class Coverage:
    """The convolutions and norms that have run. Printing it gives a table."""

    rows: Sequence[Row]

    @property
    def share(self) -> float:
        """Of their FLOPs, the part that ran on finfarm's kernels."""
        whole = sum(row.flops * row.calls for row in self.rows)
        return sum(row.flops * row.calls for row in self.rows if row.solver) / whole if whole else 0.0

    @property
    def missed(self) -> list[str]:
        """The commands of the problems that had no winner, for `finfarm.tune`."""
        return list(dict.fromkeys(row.problem for row in self.rows if row.reason == NOT_TUNED))

    def __str__(self) -> str:
        cells = [("layer", "calls", "kernel", "gain", "problem")]
        for row in self.rows:
            kernel, gain = row.solver or f"PyTorch ({row.reason})", f"{row.gain:.2f}×" if row.gain else ""
            cells.append((row.layer, str(row.calls), kernel, gain, row.problem))
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
        ours, calls = (sum(row.calls for row in self.rows if row.solver or every) for every in (False, True))
        total = f"finfarm ran {ours} of {calls} calls to convolutions and norms, with {self.share:.1%} of their FLOPs"
        return "\n".join([*lines, total])


@dataclass(frozen=True)
class Tally:
    """Passes that run together. `take` gives how often they have run since it was last called."""

    rows: Sequence[Row]
    take: Callable[[], int]


class Ledger:
    """Counting must cost a call almost nothing, so routes keep their own counts until someone asks."""

    def __init__(self) -> None:
        self.routes: list[Tally] = []
        self.graphs: list[Tally] = []  # for what compiled graphs leave to Inductor
        self.warned = False
        self._rows: dict[tuple[str, str], Row] = {}
        self._lock = RLock()

    def coverage(self, clear: bool = False) -> Coverage:
        with self._lock:
            for tally in (*self.routes, *self.graphs):
                if calls := tally.take():
                    for row in tally.rows:
                        self._count(row, calls)
            rows = list(self._rows.values())
            if clear:
                self._rows.clear()
            return Coverage(rows)

    def forget_routes(self) -> None:
        with self._lock:
            self.coverage()
            self.routes.clear()

    def _count(self, row: Row, calls: int) -> None:
        """A pass's count starts again from 0 when its reason changes, as it does after tuning."""
        old = self._rows.get((row.layer, row.problem))
        earlier = old.calls if old and old.reason == row.reason else 0
        self._rows[row.layer, row.problem] = replace(row, calls=earlier + calls)


ledger = Ledger()


def complaint(coverage: Coverage) -> str | None:
    """What a user should be told about a step with this coverage, if anything."""
    if not coverage.rows:
        return "the model ran no convolution or norm, so no finfarm kernel ran"
    if coverage.share < LITTLE:
        costliest = max((row for row in coverage.rows if row.reason), key=lambda row: row.flops * row.calls)
        share = f"only {coverage.share:.0%}" if coverage.share else "none"
        return (
            f"{share} of the FLOPs in convolutions and norms run on finfarm's kernels; "
            f"the largest that does not is {_named(costliest)}: {costliest.reason}"
        )
    return miss(coverage.rows)


def miss(rows: Iterable[Row]) -> str | None:
    row = next((row for row in rows if row.reason == NOT_TUNED), None)
    return f"{_named(row)} is {NOT_TUNED}, so PyTorch runs it" if row else None


def complain(text: str, strict: bool) -> None:
    text += ". See finfarm.torch.report()"
    if strict:
        raise RefusedError(text)
    warnings.warn(f"finfarm: {text}", stacklevel=1)


def complain_once(text: str | None, strict: bool) -> None:
    """Once for each `apply` or compilation. In strict mode it raises every time."""
    if text and (strict or not ledger.warned):
        ledger.warned |= not strict
        complain(text, strict)


def _named(row: Row) -> str:
    return f"`{row.problem}`" + (f" in the layer {row.layer}" if row.layer else "")
