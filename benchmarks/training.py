"""Time a training step of torchvision's models in eager PyTorch and after `apply`, with and without graphs.

    python -m benchmarks.training [--model resnet50] [--format nchw]

The model's problems are tuned first, beside the vendor's baseline, unless the database has had that budget.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path

import torch
import torchvision
from torch.nn.functional import cross_entropy

import finfarm
import finfarm.torch
from benchmarks.steps import DEVICE, LOSS_SCALE, captured, card, race
from benchmarks.tables import RESULTS, write_csv

MODELS = ("resnet50", "mobilenet_v2")
FORMATS = {"nchw": torch.contiguous_format, "channels_last": torch.channels_last}
LEEWAY = 1.1  # finfarm's error against fp32 may be this many times PyTorch's
FP16_UNIT = 2.0**-11


class Trainer:
    """A copy of a model under SGD with momentum, in fp16 autocast with a fixed loss scale."""

    def __init__(self, model: torch.nn.Module, contender: str, db: Path, half: bool = True) -> None:
        self.model, self._half = deepcopy(model), half
        if contender == "finfarm":
            finfarm.torch.apply(self.model, db=db)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01 / LOSS_SCALE, 0.9, fused=True)

    def gradients(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        self.optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16, enabled=self._half, cache_enabled=False):
            loss = cross_entropy(self.model(images), labels)
        (LOSS_SCALE * loss).backward()
        return loss.detach()

    def step(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        self.gradients(images, labels)
        self.optimizer.step()


def tune(trainer: Trainer, batch: tuple, options: argparse.Namespace) -> str:
    with finfarm.torch.collect(trainer.model) as problems:
        trainer.gradients(*batch)
    began = time.monotonic()
    if options.budget:
        report = finfarm.tune(
            *problems, budget=options.budget, baseline=not options.no_baseline, db=options.db
        )
        for error in report.errors:
            print(f"error: {error.where}: {error.message}", file=sys.stderr)
    kinds, totals = Counter(), Counter()
    for result in finfarm.find(*problems, db=options.db).results:
        own, vendor = result.best.time_ms, result.baseline and result.baseline.time_ms
        if result.baseline and not vendor:
            print(f"  vendor {result.baseline.verdict} on {result.key}: {result.baseline.evidence[:200]}")
        kinds["untuned" if not own else "vendor's" if vendor and vendor <= own else "finfarm's"] += 1
        if own and vendor:
            totals.update(vendor=result.count * vendor, chosen=result.count * min(own, vendor))
    text = f"problems {dict(kinds)} after {time.monotonic() - began:.0f} s of tuning"
    if totals:
        text += (
            f"; a step's take {totals['vendor']:.2f} ms by the vendor and {totals['chosen']:.2f} ms as chosen"
        )
    return text


def measure(model: torch.nn.Module, batch: tuple, options: argparse.Namespace) -> dict[str, dict[str, float]]:
    steps = {name: partial(Trainer(model, name, options.db).step, *batch) for name in ("torch", "finfarm")}
    for step in [*steps.values()] * 3:
        step()
    times = {"eager": race(steps)}
    if DEVICE == "cuda":
        times["graph"] = race({name: captured(step) for name, step in steps.items()})
    return times


def agreement(
    model: torch.nn.Module, draw: Callable[[], tuple], options: argparse.Namespace
) -> tuple[bool, str]:
    """Train on finfarm, and at each step hold its loss and gradients, and PyTorch's, against PyTorch's in fp32.

    All three start each step from the same weights, since two fp16 runs part ways whoever computes them.
    """
    own, theirs = (Trainer(model, contender, options.db) for contender in ("finfarm", "torch"))
    exact = Trainer(model, "torch", options.db, half=False)
    errors = []

    def outcome(trainer: Trainer, batch: tuple) -> list[torch.Tensor]:
        loss = trainer.gradients(*batch)
        return [loss, torch.cat([parameter.grad.flatten() for parameter in trainer.model.parameters()])]

    for _ in range(options.agreement):
        batch = draw()
        for other in (theirs, exact):
            other.model.load_state_dict(own.model.state_dict())
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            wanted = outcome(exact, batch)
        found = [outcome(trainer, batch) for trainer in (own, theirs)]
        errors.append(
            [[float((a - b).norm() / b.norm()) for a, b in zip(f, wanted, strict=True)] for f in found]
        )
        own.optimizer.step()
    ours, pytorch = torch.tensor(errors).amax(0)
    agrees = bool((ours <= LEEWAY * pytorch + FP16_UNIT).all())
    return agrees, (
        f"{'agrees' if agrees else 'DISAGREES'} over {options.agreement} steps; largest relative error against fp32: "
        f"loss {ours[0]:.2g} (PyTorch {pytorch[0]:.2g}), gradients {ours[1]:.2g} (PyTorch {pytorch[1]:.2g})"
    )


def run(name: str, order: str, options: argparse.Namespace) -> tuple[bool, list[dict]]:
    random = torch.Generator(DEVICE).manual_seed(0)

    def draw() -> tuple[torch.Tensor, torch.Tensor]:
        images = torch.randn(options.batch, 3, options.size, options.size, generator=random, device=DEVICE)
        labels = torch.randint(1000, (options.batch,), generator=random, device=DEVICE)
        return images.contiguous(memory_format=FORMATS[order]), labels

    def say(text: str) -> None:
        print(f"{name} {order}: {text}", flush=True)

    torch.manual_seed(0)
    model, batch = getattr(torchvision.models, name)().to(DEVICE, memory_format=FORMATS[order]), draw()
    say(tune(Trainer(model, "torch", options.db), batch, options))
    rows = []
    for mode, times in measure(model, batch, options).items():
        first = next(iter(times.values()))
        say(f"{mode}: " + ", ".join(f"{who} {ms:.2f} ms ({first / ms:.2f}×)" for who, ms in times.items()))
        shared = {"model": name, "format": order, "batch": options.batch, "mode": mode}
        rows += [
            {**shared, "contender": who, "step_ms": round(ms, 3), "card": card()} for who, ms in times.items()
        ]
    agrees = True
    if options.agreement:
        for layer in model.modules():
            if isinstance(layer, torch.nn.Dropout):  # its mask depends on the type
                layer.p = 0.0
        agrees, text = agreement(model, draw, options)
        say(text)
    return agrees, rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", action="append", help=f"of torchvision; by default {' and '.join(MODELS)}")
    parser.add_argument("--format", action="append", choices=FORMATS, help="by default both")
    parser.add_argument(
        "--budget", type=float, default=2.0, help="seconds of search a problem; 0 tunes nothing"
    )
    parser.add_argument("--no-baseline", action="store_true", help="do not time the vendor's kernels")
    parser.add_argument("--db", type=Path, help="keep the results here; by default they are thrown away")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--size", type=int, default=224, help="of the images")
    parser.add_argument("--agreement", type=int, default=20, metavar="STEPS", help="0 skips the comparison")
    parser.add_argument("--out", type=Path, default=RESULTS / "training.csv")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    rows, all_agree = [], True
    with tempfile.TemporaryDirectory() as scratch:
        options.db = options.db or Path(scratch, "results.db")
        for name in options.model or MODELS:
            for order in options.format or FORMATS:
                agrees, found = run(name, order, options)
                rows, all_agree = rows + found, all_agree and agrees
                torch.cuda.empty_cache()
                write_csv(rows, options.out)
    sys.exit(0 if all_agree else 1)


if __name__ == "__main__":
    main()
