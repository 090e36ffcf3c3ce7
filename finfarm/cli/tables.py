"""Results as tables for a terminal."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

from finfarm.jobs.results import Compilation, Entry, Kernel, Result, Survey

if TYPE_CHECKING:
    from finfarm.jobs.exchange.diff import Change


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """No cell is wrapped, so that a key can be copied. A header that starts with > is of numbers."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        grid.add_column(header.lstrip(">"), justify="right" if header.startswith(">") else "left")
    for row in rows:
        grid.add_row(*("" if cell is None else str(cell) for cell in row))
    console = Console(markup=False, emoji=False, highlight=False, width=10_000)
    with console.capture() as text:
        console.print(grid)
    print("\n".join(line.rstrip() for line in text.get().splitlines()))


def listed(results: list[Entry]) -> None:
    table([">count", "problem", "command"], ((each.count, _problem(each), each.command) for each in results))


def tuned(results: list[Result]) -> None:
    device = results[0].device
    print(f"Measured on {device.name} ({device.arch}, {device.num_cu} compute units)\n")
    compared = [">vendor", ">speed-up"] if any(result.baseline for result in results) else []
    table(
        ["problem", "winner", ">time", *compared, ">rate", ">of floor", ">tried", ">failed"],
        (
            [
                _problem(result),
                result.best.solver if result.best else "none",
                duration(result.best.time_ms if result.best else None),
                *(_against_vendor(result) if compared else ()),
                *_speed(result),
                len(result.candidates),
                sum(each.verdict.failed for each in result.candidates if each.verdict),
            ]
            for result in results
        ),
    )


def found(results: list[Result]) -> None:
    compared = ["imported", ">imported time", ">speed-up"] if any(each.imported for each in results) else []
    table(
        ["problem", "device", "source", "kernel", ">time", ">workspace", *compared],
        (
            [
                _problem(result),
                f"{result.device.arch}/{result.device.num_cu}",
                result.source,
                _kernel(result.best),
                duration(result.best.time_ms if result.best else None),
                result.best and result.best.workspace,
                *(_against_imported(result) if compared else ()),
            ]
            for result in results
        ),
    )


def surveyed(results: list[Survey]) -> None:
    for result in results:
        print(f"{result.description}, on {result.device.arch}\n{result.command}\n")
        rows = ([s.solver, s.configurations or None, s.reason] for s in result.solvers)
        table(["solver", ">configurations", "why not"], rows)
        print()


def compiled(results: list[Compilation]) -> None:
    for result in results:
        print(f"{result.description}, for {result.device.arch}\n{result.command}\n")
        table(
            ["solver", "kernel", ">registers", ">shared", ">spilled", "code object"],
            (
                [
                    *(_kernel(built), use.kernel, use.registers, use.shared_bytes, use.spill_bytes),
                    code.path or code.sha256[:16],
                ]
                for built in result.kernels
                for code in built.objects
                for use in code.kernels
            ),
        )
        print()


def changed(changes: "list[Change]") -> None:
    if rows := [
        [
            *(_problem(change), change.device.name, change.status),
            *(duration(kernel.time_ms) if kernel else None for kernel in (change.old, change.new)),
            f"{change.ratio - 1:+.1%}" if change.ratio else None,
            _kernel(change.new),
        ]
        for change in changes
        if change.status != "same"
    ]:
        table(["problem", "device", "status", ">old", ">new", ">change", "new winner"], rows)
        print()
    print(", ".join(f"{number} {status}" for status, number in Counter(c.status for c in changes).items()))


def duration(time_ms: float | None) -> str | None:
    if time_ms is None:
        return None
    return f"{time_ms * 1000:.1f} µs" if time_ms < 1 else f"{time_ms:.2f} ms"


def _problem(entry: Entry) -> str:
    """In words, with the key on a second line. A result that release 0.1.0 stored has only the key."""
    return f"{entry.description}\n  {entry.key}" if entry.description else entry.key


def _kernel(kernel: Kernel | None) -> str:
    if kernel is None:
        return "none"
    if isinstance(kernel.params, str):
        return f"{kernel.solver} {kernel.params}"
    return " ".join([kernel.solver, *(f"{name}={value}" for name, value in sorted(kernel.params.items()))])


def _against_vendor(result: Result) -> tuple[str | None, str | None]:
    if not (vendor := result.baseline):
        return None, None
    return duration(vendor.time_ms) or vendor.verdict, _speed_up(result, vendor.time_ms)


def _against_imported(result: Result) -> tuple[str | None, str | None, str | None]:
    if not (other := result.imported):
        return None, None, None
    return other.solver, duration(other.time_ms), _speed_up(result, other.time_ms)


def _speed_up(result: Result, other_ms: float | None) -> str | None:
    own_ms = result.best.time_ms if result.best else None
    return f"{other_ms / own_ms:.2f}×" if other_ms and own_ms else None


def _speed(result: Result) -> tuple[str | None, str | None]:
    """The rate that matters, FLOP/s for work that is heavy in arithmetic, and the share of the floor."""
    if not (result.best and result.best.time_ms and result.flops and result.bytes):
        return None, None
    time_ms = result.best.time_ms
    if result.flops > 20 * result.bytes:
        giga = result.flops / time_ms / 1e6
        rate = f"{giga / 1000:.1f} TFLOP/s" if giga >= 1000 else f"{giga:.1f} GFLOP/s"
    else:
        giga = result.bytes / time_ms / 1e6
        rate = f"{giga:.0f} GB/s" if giga >= 100 else f"{giga:.2g} GB/s"
    return rate, f"{result.floor_ms / time_ms:.1%}" if result.floor_ms else None
