"""A problem's code objects, for any target and with no GPU."""

from dataclasses import asdict, dataclass
from pathlib import Path

from finfarm.backends.base import CodeObject, CompileError
from finfarm.core import Target
from finfarm.db import Store
from finfarm.formats import Request
from finfarm.jobs import results
from finfarm.jobs.batch import target_of
from finfarm.jobs.find.neighbours import examples
from finfarm.jobs.solvers import usable
from finfarm.solvers import is_dynamic
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.predict import predict

SUFFIXES = {"amd": ".hsaco", "nvidia": ".cubin", "cpu": ".so"}


@dataclass(frozen=True)
class Builder:
    """Compiles each applicable solver's best known configuration, and stores the code objects."""

    store: Store
    pool: CompilePool
    solvers: tuple[str, ...] = ()
    out: Path | None = None  # a folder that gets a copy of each code object

    def compile(self, request: Request) -> results.Compilation:
        problem, target = request.problem, target_of(request)
        solvers = usable(problem, target, self.solvers)
        near = examples(self.store, problem, target)
        chosen = list(predict(problem, target, near, solvers=solvers))
        pending = [[self.pool.submit(build, target) for build in each.plan.builds] for each in chosen]
        kernels = []
        for candidate, futures in zip(chosen, pending, strict=True):
            kernel = results.Compiled(
                solver=candidate.solver,
                params=candidate.params,
                workspace=candidate.plan.workspace,
                deterministic=candidate.plan.deterministic,
                dynamic=is_dynamic(candidate.solver),
            )
            kernels.append(kernel)
            try:
                objects = [future.result() for future in futures]
            except CompileError as error:
                kernel.error = str(error)
                continue
            self.store.objects.add(objects)
            kernel.objects = [self._deliver(code, candidate.solver, target) for code in objects]
        device = results.Device(arch=target.arch, num_cu=target.num_cu)
        return results.Compilation(**results.entry(request), device=device, kernels=kernels)

    def _deliver(self, code: CodeObject, solver: str, target: Target) -> results.CodeObject:
        path = self.out and self.out / f"{solver}-{code.arch}-{code.digest[:16]}{SUFFIXES[target.platform]}"
        if path:
            path.write_bytes(code.binary)
        return results.CodeObject(
            sha256=code.digest,
            arch=code.arch,
            toolchain=code.toolchain,
            size=len(code.binary),
            kernels=[results.Resources(**asdict(use)) for use in code.kernels],
            path=str(path) if path else None,
        )
