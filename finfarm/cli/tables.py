"""Results as tables for a terminal."""

from collections import Counter

from finfarm.cli.report import table
from finfarm.jobs.diff import Change
from finfarm.jobs.results import Compilation, Kernel, Result, Survey


def tuned(results: list[Result]) -> None:
    device = results[0].device
    print(f"Measured on {device.name} ({device.arch}, {device.num_cu} compute units)\n")
    compared = [">vendor", ">speed-up"] if any(result.baseline for result in results) else []
    table(
        ["problem", "winner", ">time", *compared, ">rate", ">of floor", ">tried", ">failed"],
        (
            [
                result.key,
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
    table(
        ["problem", "device", "source", "kernel", ">time", ">workspace"],
        (
            [
                result.key,
                f"{result.device.arch}/{result.device.num_cu}",
                result.source,
                _kernel(result.best),
                duration(result.best.time_ms if result.best else None),
                result.best and result.best.workspace,
            ]
            for result in results
        ),
    )


def surveyed(results: list[Survey]) -> None:
    for result in results:
        print(f"{result.command}  on {result.device.arch}\n")
        rows = ([s.solver, s.configurations or None, s.reason or "applies"] for s in result.solvers)
        table(["solver", ">configurations", "verdict"], rows)
        print()


def compiled(results: list[Compilation]) -> None:
    for result in results:
        print(f"{result.command}  for {result.device.arch}\n")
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


def changed(changes: list[Change]) -> None:
    if rows := [
        [
            *(change.key, change.device.name, change.status),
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


def _kernel(kernel: Kernel | None) -> str:
    if kernel is None:
        return "none"
    if isinstance(kernel.params, str):
        return f"{kernel.solver} {kernel.params}"
    return " ".join([kernel.solver, *(f"{name}={value}" for name, value in kernel.params.items())])


def _against_vendor(result: Result) -> tuple[str | None, str | None]:
    if not (vendor := result.baseline):
        return None, None
    own_ms = result.best.time_ms if result.best else None
    speed_up = f"{vendor.time_ms / own_ms:.2f}×" if vendor.time_ms and own_ms else None
    return duration(vendor.time_ms) or vendor.verdict, speed_up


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
