"""Tune one size of a layer, then run other sizes on that winner: beside their own tuned winners and PyTorch.

    python -m benchmarks.dynamic [LAYER]... [--sizes N] [--budget SECONDS] [--torch] [--keep DIR]

A LAYER is a driver command, or one of the names below; by default all of those. The other sizes are seeded, and have
half to twice the elements. Every second one has only multiples of 8 in its image. Each result is checked against the
float64 reference, and any compile for those sizes is an error.

The first call on a new size is timed after two other new sizes have run, with PyTorch's allocator already filled.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from math import prod
from pathlib import Path
from random import Random
from statistics import geometric_mean, median
from unittest.mock import patch

import torch

import finfarm
import finfarm.torch
from benchmarks import peers
from benchmarks.tables import write_csv
from finfarm.backends import open_device
from finfarm.core import Problem, Role
from finfarm.core.registry import operation_of
from finfarm.db import Store
from finfarm.formats import command, parse_problem
from finfarm.jobs.exchange.bundling import gather, save
from finfarm.jobs.exchange.selection import Selection
from finfarm.jobs.find.lookup import choose
from finfarm.operations.conv.problem import Conv
from finfarm.runtime.libraries import torch_type
from finfarm.runtime.program import Program
from finfarm.torch.backend import backend
from finfarm.tuning import vendor
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator

LAYERS = {
    "vocoder": "convfp16 -n 1 -c 128 -H 1 -W 32768 -k 128 -y 1 -x 7 -q 9 -j 3 -F 1",
    "decoder": "convfp16 -n 1 -c 512 -H 128 -W 128 -k 512 -p 1 -q 1 -F 1 -I NHWC -f NHWC -O NHWC",
    "depthwise": "convfp16 -n 32 -c 144 -H 56 -W 56 -k 144 -p 1 -q 1 -g 144 -F 1",
    "depthwise-last": "convfp16 -n 32 -c 144 -H 56 -W 56 -k 144 -p 1 -q 1 -g 144 -F 1 -I NHWC -f NHWC -O NHWC",
    "groupnorm": "groupnormfp16 -n 1 -c 512 -H 128 -W 128 -g 32 -m 1 -F 1 --epilogue silu",
}
FIRST_CALLS, WARM_UP = 9, 2
no_compiling = partial(
    patch.object, CompilePool, "submit", side_effect=AssertionError("a new size was compiled")
)


def other_sizes(problem: Problem) -> Iterator[Problem]:
    """All different. Each axis that is longer than 1 is scaled by a factor of its own."""
    random, seen = Random(problem.key), {problem}
    batch, _, *image = problem.tensors[0].shape

    def scaled(size: int, multiple: int) -> int:
        return max(round(size * 2 ** random.uniform(-1, 1) / multiple), 1) * multiple if size > 1 else 1

    while True:
        n, sizes = scaled(batch, 1), tuple(scaled(size, 1 if len(seen) % 2 else 8) for size in image)
        other = operation_of(problem).resized(problem, n, sizes)
        if other not in seen and 0.5 <= n * prod(sizes) / (batch * prod(image)) <= 2:
            seen.add(other)
            yield other


def tune(layers: dict[Problem, list[Problem]], folder: Path, budget: float) -> None:
    """The layers' static winners come first, since the other sizes' searches start from their neighbours'."""
    others = [other for sizes in layers.values() for other in sizes]
    for problems, db, dynamic, seconds in (
        (layers, "dynamic.db", True, 5 * budget),
        (layers, "static.db", False, 5 * budget),
        (others, "static.db", False, budget),
    ):
        if errors := finfarm.tune(*problems, budget=seconds, dynamic=dynamic, db=folder / db).errors:
            raise SystemExit(errors[0].message)


def measure(problem: Problem, stores: dict[str, Store], evaluator: Evaluator) -> dict:
    device, row, contenders = open_device(), {"command": command(problem)}, {}
    with ExitStack() as stack:
        for name, store in stores.items():
            choice = choose(store, problem, device.info.target, name=device.info.name)
            if not choice.rows:
                raise SystemExit(f"{name}.db has no compiled kernel for {problem.key}")
            [objects] = store.objects.of_rows([choice.rows[0].id]).values()
            plan, row[name] = choice.candidates[0].plan, choice.candidates[0].solver
            if name == "dynamic" and (failure := evaluator.verify(problem, plan, objects, full=False)):
                raise SystemExit(f"{problem.key} is wrong: {failure.evidence}")
            program = Program(device, plan, [code.binary for code in objects], problem.scalars)
            contenders[name] = peers.ours(problem, stack.enter_context(closing(program)))
        times = peers.race(problem, contenders | {"vendor": partial(vendor.compute, problem)})
    return row | {f"{name}_us": round(us, 2) for name, us in times.items()} | {"card": device.info.name}


def module_of(p: Problem) -> torch.nn.Module:
    """Without the epilogue."""
    if isinstance(p, Conv):
        module = torch.nn.Conv2d(p.c, p.k, p.filter, p.stride, p.pad, p.dilation, p.groups, bias=False)
    else:
        module = torch.nn.GroupNorm(p.groups, p.c)
    layout = torch.channels_last if p.x.channels_last else torch.contiguous_format
    return module.to(peers.DEVICE, torch_type(p.dtype), memory_format=layout).requires_grad_(False)


def first_call_ms(sizes: Iterator[Problem], call: Callable[[str, dict], object]) -> list[float]:
    times = []
    for problem in islice(sizes, WARM_UP + FIRST_CALLS):
        text = command(problem)
        inputs = {
            t.name: vendor.empty(t, peers.DEVICE).fill_(1) for t in problem.tensors if t.role is not Role.OUT
        }
        torch.cuda.synchronize()
        began = time.perf_counter()
        call(text, inputs)
        times.append(1e3 * (time.perf_counter() - began))
    return times[WARM_UP:]


def first_calls(layer: Problem, sizes: Iterator[Problem], db: Path, in_torch: bool) -> dict[str, list[float]]:
    with Store(db) as store:
        bundle = finfarm.Bundle(save(gather(store, Selection())[0], str(db.with_suffix(".bundle"))))
    torch.empty(32 * layer.traffic, dtype=torch.uint8, device=peers.DEVICE)
    calls = {
        "run": lambda text, inputs: finfarm.run(text, db=db, **inputs),
        "bundle": lambda text, inputs: bundle.run(text, **inputs),
    }
    if in_torch:
        torch.compiler.reset()
        eager, options = module_of(layer), {"db": db, "strict": True}
        finfarm.torch.apply(eager, **options)
        traced = torch.nn.Sequential(module_of(layer), *[torch.nn.SiLU()] * bool(layer.epilogue))
        options |= {"budget": 0, "layout_optimization": False}
        compiled = torch.compile(traced, backend=backend, dynamic=True, options=options)
        calls["compiled"] = lambda _, inputs: compiled(inputs["x"])
        if not layer.epilogue:  # eager mode fuses nothing
            calls["eager"] = lambda _, inputs: eager(inputs["x"])
    with no_compiling():
        return {name: first_call_ms(sizes, call) for name, call in calls.items()}


def summary(rows: list[dict]) -> str:
    def ratio(other: str) -> str:
        ratios = [row["dynamic_us"] / row[other] for row in rows]
        return f"{geometric_mean(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"

    solvers = ", ".join(sorted({row["dynamic"] for row in rows}))
    return (
        f"{solvers} is right on {len(rows)} sizes, in {ratio('static_us')} the time of their own winners "
        f"and {ratio('vendor_us')} the vendor's"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("layers", nargs="*", default=list(LAYERS), help=", ".join(LAYERS))
    parser.add_argument("--sizes", type=int, default=20)
    parser.add_argument(
        "--budget", type=float, default=2, help="for each other size; the layer gets five times that"
    )
    parser.add_argument(
        "--keep", type=Path, help="a folder for the databases; by default they are thrown away"
    )
    parser.add_argument("--tune-only", action="store_true")
    parser.add_argument("--measure-only", action="store_true")
    parser.add_argument("--torch", action="store_true", help="time first calls through PyTorch too")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "dynamic.csv")
    options = parser.parse_args()
    named = {name: parse_problem(LAYERS.get(name, name))[0].problem for name in options.layers}
    fresh = {layer: other_sizes(layer) for layer in named.values()}
    layers = {layer: list(islice(sizes, options.sizes)) for layer, sizes in fresh.items()}
    with ExitStack() as stack:
        folder = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        if not options.measure_only:
            tune(layers, folder, options.budget)
        if options.tune_only:
            return
        vendor.call_each([p for sizes in layers.values() for p in sizes], open_device())  # cuDNN compiles
        stores = {name: stack.enter_context(Store(folder / f"{name}.db")) for name in ("dynamic", "static")}
        evaluator, rows = stack.enter_context(Evaluator()), []
        for name, layer in named.items():
            rows += [measure(problem, stores, evaluator) for problem in layers[layer]]
            write_csv(rows, options.out)
            print(f"{name}: {summary(rows[-options.sizes :])}", flush=True)
        for name, layer in named.items():
            times = first_calls(layer, fresh[layer], folder / "dynamic.db", options.torch)
            medians = (f"{way} {median(ms):.2f} (at most {max(ms):.2f})" for way, ms in times.items())
            print(f"{name}: first calls, in ms: {', '.join(medians)}", flush=True)


if __name__ == "__main__":
    main()
