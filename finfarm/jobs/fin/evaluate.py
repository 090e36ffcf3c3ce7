"""Fin's evaluate steps: which candidates a job's code objects make up, and the best of them."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from operator import attrgetter

from finfarm.backends import compiler
from finfarm.backends.base import CodeObject, CompileError
from finfarm.core import Problem, RefusedError, Target
from finfarm.core.errors import shown
from finfarm.core.plan import Build
from finfarm.db import Store
from finfarm.formats.kernel_objects import KernelObject, Label
from finfarm.jobs.fin.naming import params_text
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.finals import Finals
from finfarm.tuning.records import Candidate, Measurement, Outcome, Verdict


@dataclass(frozen=True)
class Offer:
    candidate: Candidate
    objects: tuple[CodeObject, ...] | None = None  # None if it is still to be compiled


def offers_from(
    objects: Sequence[KernelObject],
    candidates: Sequence[Candidate],
    target: Target,
    rebuild: Callable[[Build], CodeObject] | None,
) -> list[Offer]:
    """The candidates for which a job holds every code object. Raises RefusedError at the first unfit object.

    With `rebuild`, the job's bytes are only ever compared with what it gives: they are not parsed or loaded.
    """
    every = dict.fromkeys(build for candidate in candidates for build in candidate.plan.builds)
    sources = {build: Label.of(build, target).source for build in every}
    builds = {source: build for build, source in sources.items()}
    found: dict[str, CodeObject] = {}
    wanted = set()
    for each in objects:
        label = each.label
        if label and label.arch != target.arch:
            raise RefusedError(f"{each} is for {shown(label.arch)}, and this device is {target.arch}")
        if label is None:
            raise RefusedError(f"{each} does not come from one of finfarm's compile steps")
        wanted.add(label.params)
        if label.source in builds and label.source not in found:
            binary, build = each.binary(), builds[label.source]
            found[label.source] = (
                _rebuilt(each, binary, build, rebuild) if rebuild else _read(each, binary, target)
            )
    offers = [
        Offer(candidate, tuple(found[sources[build]] for build in candidate.plan.builds))
        for candidate in candidates
        if (None in wanted or params_text(candidate.params) in wanted)
        and all(sources[build] in found for build in candidate.plan.builds)
    ]
    if not offers:
        raise RefusedError(
            "the code objects make up none of the solver's configurations: they are for another problem, "
            f"another version of finfarm, or other than this device's {target.num_cu} compute units"
        )
    return offers


def _read(origin: KernelObject, binary: bytes, target: Target) -> CodeObject:
    try:
        arch, kernels = compiler(target.platform).inspect(binary)
    except Exception as error:  # an ELF reader fails in many ways on another platform's bytes
        raise RefusedError(f"{origin} is damaged or not for this device ({target.arch}): {error}") from None
    if arch != target.arch:
        raise RefusedError(f"{origin} is for {arch}, and this device is {target.arch}")
    return CodeObject(binary, arch, kernels, "a Fin compile step")


def _rebuilt(
    origin: KernelObject, binary: bytes, build: Build, rebuild: Callable[[Build], CodeObject]
) -> CodeObject:
    with suppress(CompileError):
        if (code := rebuild(build)).binary == binary:
            return code
    raise RefusedError(
        f"{origin} is not what this service builds, so it is not loaded; send the output of this "
        "service's compile step, or no kernel_objects"
    )


@dataclass(frozen=True)
class CandidateRunner:
    """Verifies and times one problem's candidates, and stores each outcome."""

    store: Store
    pool: CompilePool
    evaluator: Evaluator
    problem: Problem
    watch: Callable[[Outcome | None], None]

    def best(self, offers: Sequence[Offer], seconds: float) -> Outcome:
        """The fastest verified offer, or else the first failure. Time runs out only once one has verified."""
        end = time.monotonic() + seconds
        outcomes: list[Outcome] = []
        for at, offer in enumerate(offers):
            best_ms = min((each.ms for each in outcomes), default=inf)
            if best_ms < inf and time.monotonic() > end:
                break
            for later in offers[at : at + self.pool.workers]:  # compile ahead of the device
                for build in later.candidate.plan.builds if later.objects is None else ():
                    self.pool.submit(build, self.evaluator.info.target)
            outcomes.append(self._record(self._try(offer, best_ms)))
        return self._final(outcomes)

    def _try(self, offer: Offer, best_ms: float) -> Outcome:
        plan = offer.candidate.plan
        try:
            objects = offer.objects or self.pool.compile(plan, self.evaluator.info.target)
        except CompileError as error:
            return Outcome(offer.candidate, Measurement(Verdict.COMPILE_ERROR, evidence=str(error)))
        return Outcome(
            offer.candidate, self.evaluator.evaluate(self.problem, plan, objects, best_ms), objects
        )

    def _final(self, outcomes: list[Outcome]) -> Outcome:
        finals = Finals(self.problem, self.pool, self.evaluator, outcomes)
        for outcome in finals:
            self._record(outcome)
        return min(finals.outcomes, key=attrgetter("ms"))

    def _record(self, outcome: Outcome) -> Outcome:
        self.store.record(self.store.tuning(self.problem, self.evaluator.info), outcome)
        self.watch(outcome)
        return outcome
