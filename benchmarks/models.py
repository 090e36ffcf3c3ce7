"""Time whole models under `torch.compile`, with Inductor alone and with finfarm's backend.

    python -m benchmarks.models [--model resnet50-training] [--db models.db] [--profile FOLDER]

Both sides run in one process, in interleaved rounds, with and without a CUDA graph. In inference, Inductor is
timed with and without freezing, and the faster counts. Training is forward and backward under fp16 autocast,
with no optimiser, and inference is `model.half().eval()`. It needs torchvision and timm.
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

import finfarm.torch
from benchmarks.steps import DEVICE, LOSS_SCALE, captured, card, race
from benchmarks.tables import RESULTS, write_csv
from finfarm.torch.backend import backend


class Residual(nn.Module):
    def __init__(self, channels: int, out: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(32, channels), nn.Conv2d(channels, out, 3, padding=1)
        self.norm2, self.conv2 = nn.GroupNorm(32, out), nn.Conv2d(out, out, 3, padding=1)
        self.skip = nn.Identity() if channels == out else nn.Conv2d(channels, out, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.conv1(functional.silu(self.norm1(x)))
        return self.conv2(functional.silu(self.norm2(h))) + self.skip(x)


def decoder() -> nn.Module:
    """That of a latent diffusion model, without its attention block."""
    layers, channels = [nn.Conv2d(4, 512, 3, padding=1), Residual(512, 512), Residual(512, 512)], 512
    for level, width in enumerate((512, 512, 256, 128)):
        layers += [Residual(channels, width), Residual(width, width), Residual(width, width)]
        if level < 3:
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1)]
        channels = width
    return nn.Sequential(*layers, nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 3, 3, padding=1))


def resnet50() -> nn.Module:
    import torchvision

    return torchvision.models.resnet50()


def from_timm(name: str) -> Callable[[], nn.Module]:
    def make() -> nn.Module:
        import timm

        return timm.create_model(name)

    return make


class Case(NamedTuple):
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    training: bool
    order: torch.memory_format = torch.channels_last


CASES = {
    "resnet50-training": Case(resnet50, (128, 3, 224, 224), True),
    "efficientnet_b0-training": Case(from_timm("efficientnet_b0"), (128, 3, 224, 224), True),
    "convnext_tiny-training": Case(from_timm("convnext_tiny"), (64, 3, 224, 224), True),
    "resnet50-inference-32": Case(resnet50, (32, 3, 224, 224), False),
    "resnet50-inference-1": Case(resnet50, (1, 3, 224, 224), False),
    "decoder": Case(decoder, (1, 4, 128, 128), False, torch.contiguous_format),
}


def stepper(model: nn.Module, x: torch.Tensor, half: bool = True) -> Callable[[], torch.Tensor]:
    """A function that takes one step, and gives the model's output."""
    labels = torch.arange(len(x), device=x.device)

    def infer() -> torch.Tensor:
        with torch.no_grad():
            return model(x)

    def train() -> torch.Tensor:
        model.zero_grad()
        with torch.autocast(DEVICE, torch.float16, enabled=half, cache_enabled=False):
            loss = functional.cross_entropy(y := model(x), labels)
        (LOSS_SCALE * loss).backward()
        return y.detach()

    return train if model.training else infer


def peak_mib(step: Callable[[], object], model: nn.Module) -> float:
    """The model's own tensors, and the most that a step adds to them."""
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    own = sum(tensor.nbytes for tensor in model.state_dict().values())
    return (own + torch.cuda.max_memory_allocated() - before) / 2**20


def profile(step: Callable[[], object]) -> list[tuple[str, float, int]]:
    """Each kernel of a step, in order: its name, its microseconds, and when it started."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    events = [each for each in profiler.events() if each.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda each: each.time_range.start)
    return [(each.name, each.time_range.elapsed_us(), each.time_range.start) for each in events]


def errors(steps: dict[str, Callable[[], torch.Tensor]], models: dict[str, nn.Module]) -> dict[str, float]:
    """Each side's distance from the side called fp32, in the gradients if there are any, else in the output."""

    def outcome(name: str) -> torch.Tensor:
        y = steps[name]()
        learned = [each.grad.flatten() for each in models[name].parameters() if each.grad is not None]
        return torch.cat(learned) if learned else y.float()

    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        exact = outcome("fp32")
    return {name: float((outcome(name) - exact).norm() / exact.norm()) for name in steps if name != "fp32"}


def contenders(case: Case, options: argparse.Namespace) -> dict[str, dict]:
    """The arguments of `torch.compile`, by side."""
    given = {"db": options.db, "budget": options.budget, "baseline": False if options.no_baseline else None}
    sides = {
        "inductor": {},
        "frozen": {"options": {"freezing": True}},
        "finfarm": {"backend": backend, "options": given},
    }
    return {name: sides[name] for name in options.side or sides if name != "frozen" or not case.training}


def run(name: str, options: argparse.Namespace) -> list[dict]:
    torch.compiler.reset()
    torch.manual_seed(0)
    case = CASES[name]
    model = case.make().to(DEVICE, memory_format=case.order).train(case.training)
    x = torch.randn(case.shape, device=DEVICE).contiguous(memory_format=case.order)
    dtype = torch.float32 if case.training else torch.float16
    models, steps = {}, {}
    for side, arguments in contenders(case, options).items():
        began = time.monotonic()
        with torch._inductor.config.patch(freezing=side == "frozen"):  # Dynamo reads it too
            models[side] = torch.compile(deepcopy(model).to(dtype=dtype), **arguments)
            steps[side] = stepper(models[side], x.to(dtype))
            steps[side]()
        print(f"{name}: {side} was ready after {time.monotonic() - began:.0f} s", flush=True)
    coverage = finfarm.torch.report(clear=True)
    if options.compile_only:
        return []

    columns = {"no_graph_ms": race(steps)}
    columns["error"] = errors({**steps, "fp32": stepper(model, x, half=False)}, {**models, "fp32": model})
    if DEVICE == "cuda":
        columns["peak_mib"] = {side: peak_mib(step, models[side]) for side, step in steps.items()}
        graphs = {side: captured(step) for side, step in steps.items()}
        columns["graph_ms"] = race(graphs)
    for column, values in columns.items():
        theirs = [value for side, value in values.items() if side != "finfarm"]
        ratio = f" ({min(theirs) / values['finfarm']:.2f}×)" if theirs and "finfarm" in values else ""
        listed = ", ".join(f"{side} {value:.4g}" for side, value in values.items())
        print(f"{name}: {column}: {listed}{ratio}", flush=True)
    print(f"{name}: {str(coverage).splitlines()[-1]}; {dict(Counter(row.reason for row in coverage.rows))}")
    if options.profile and DEVICE == "cuda":
        options.profile.mkdir(parents=True, exist_ok=True)
        kernels = {side: profile(graph) for side, graph in graphs.items()}
        (options.profile / f"{name}.json").write_text(json.dumps({**kernels, "report": str(coverage)}))
    finfarm.torch.report(clear=True)
    return [
        {
            "model": name,
            "side": side,
            **{key: f"{values[side]:.4g}" for key, values in columns.items()},
            "card": card(),
        }
        for side in steps
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", action="append", choices=CASES, help="by default all")
    parser.add_argument(
        "--side", action="append", choices=("inductor", "frozen", "finfarm"), help="by default all"
    )
    parser.add_argument("--budget", type=float, help="seconds of search a problem; by default the backend's")
    parser.add_argument("--no-baseline", action="store_true", help="do not time the vendor's kernels")
    parser.add_argument("--db", type=Path, help="by default FINFARM_DB")
    parser.add_argument(
        "--compile-only", action="store_true", help="fill the caches, as several processes can at once"
    )
    parser.add_argument(
        "--profile", type=Path, metavar="FOLDER", help="save each side's kernels and times here"
    )
    parser.add_argument("--out", type=Path, default=RESULTS / "models.csv")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    rows = []
    for name in options.model or CASES:
        if rows := rows + run(name, options):
            write_csv(rows, options.out)


if __name__ == "__main__":
    main()
