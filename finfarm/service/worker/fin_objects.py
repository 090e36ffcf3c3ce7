"""What a Fin job's compile steps built, in the form that `finfarm compile` reports."""

from dataclasses import asdict
from hashlib import sha256

from finfarm.backends import compiler
from finfarm.core import Target
from finfarm.formats import Request
from finfarm.formats.kernel_objects import KernelObject
from finfarm.formats.records import Json
from finfarm.jobs.results import CodeObject, Compilation, Compiled, Device, Resources, entry

_STEPS = ("miopen_find_compile_result", "miopen_perf_compile_result")


def compilation_of(output: Json, request: Request, target: Target) -> Compilation | None:
    """None if the job has no compile step. Solvers that were ruled out are not listed."""
    items = [item for step in _STEPS for item in output.get(step, ())]
    if not items:
        return None
    kernels = [
        Compiled(
            solver=item["solver_name"],
            params=item.get("params", ""),
            workspace=item.get("workspace"),
            objects=[_inspected(each.binary(), target) for each in KernelObject.of(item)],
            error=None if item["kernel_objects"] else item["reason"],
        )
        for item in items
        if item["kernel_objects"] or item["reason"].startswith("No solutions")
    ]
    device = Device(arch=target.arch, num_cu=target.num_cu)
    return Compilation(**entry(request), device=device, kernels=kernels)


def _inspected(binary: bytes, target: Target) -> CodeObject:
    tool = compiler(target.platform)
    arch, kernels = tool.inspect(binary)
    return CodeObject(
        sha256=sha256(binary).hexdigest(),
        arch=arch,
        toolchain=tool.toolchain,
        size=len(binary),
        kernels=[Resources(**asdict(use)) for use in kernels],
    )
