"""Gathering the store's winners into a bundle, or into C files."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from finfarm.backends.base import CodeObject, CompileError
from finfarm.core import Problem, RefusedError, Target
from finfarm.core.signature import Signature
from finfarm.db import Store, Tuning
from finfarm.formats import Request
from finfarm.formats.output import as_folder, atomic
from finfarm.jobs.exchange.selection import Selection
from finfarm.jobs.find.lookup import Limits, choose
from finfarm.jobs.resizing import layer_of, traced, with_formula
from finfarm.jobs.results import Error
from finfarm.jobs.staleness import candidate_if_fresh
from finfarm.kernels import fingerprint
from finfarm.runtime import c
from finfarm.runtime.bundle import VERSION, Contents, Manifest, Winner
from finfarm.solvers import is_dynamic
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.records import Baseline, Candidate


def pack(store: Store, tunings: Iterable[Tuning], dynamic: bool = False) -> Contents | None:
    """The fastest fresh kernel of each of one card's tunings, with the very bytes that were verified.

    Each dynamic solver's fastest is kept too, even if it did not win. With `dynamic`, only those can win.
    """
    winners: dict[str, Winner] = {}
    resizable: dict[tuple[str, str], Winner] = {}
    binaries: dict[str, bytes] = {}
    for tuning in tunings:
        key = tuning.key
        for row in store.rows(tuning):
            wanted = (
                (key, row.solver) not in resizable
                if is_dynamic(row.solver)
                else not (dynamic or key in winners)
            )
            if not (wanted and row.measurement.servable):
                continue
            if candidate := candidate_if_fresh(row, tuning.problem, tuning.card.target):
                objects = store.objects.of_rows([row.id])[row.id]
                binaries |= {code.digest: code.binary for code in objects}
                winner = _winner(tuning.problem, candidate, objects, row.measurement.time_ms, tuning.baseline)
                winners.setdefault(key, winner)
                if is_dynamic(row.solver):
                    resizable[key, row.solver] = replace(winner, fingerprint=row.fingerprint)
    if not winners:
        return None
    return Contents(
        Manifest(VERSION, *tuning.card, _by_key(winners.values()), _by_key(resizable.values())), binaries
    )


def gather(
    store: Store, selection: Selection, workload: Sequence[Request] | None = None, dynamic: bool = False
) -> tuple[Contents, list[Error]]:
    """One card's winners for a workload, or else for everything, and an error for each problem that has none."""
    if (contents := pack(store, _one_card(store, selection, workload), dynamic)) is None:
        what = f"tuned {'dynamic ' * dynamic}kernels{' for these problems' * bool(workload)}"
        raise RefusedError(f"{selection.lacks(what)}; tune first, or use `finfarm export --predicted`")
    held = {winner.problem.key for winner in contents.manifest.winners}
    return _with_formulas(contents), [
        Error(where=request.where, message=f"{request.problem.key} has no fresh winner: tune it first")
        for request in workload or ()
        if request.problem.key not in held
    ]


def gather_or_predict(
    store: Store, selection: Selection, workload: Sequence[Request] | None, dynamic: bool = False
) -> tuple[Contents, list[Error]]:
    """As `gather`, but a problem with no winner gets its predicted kernel, which needs no device."""
    if not workload or selection.arch is None:
        raise RefusedError("--predicted needs --arch, and an INPUT that names the problems")
    contents = pack(store, _one_card(store, selection, workload), dynamic)
    if contents is None:
        target = Target.parse(selection.arch, selection.num_cu)
        contents = Contents(Manifest(VERSION, target.arch, target.num_cu, target.arch, ()), {})
    target = Target.parse(contents.manifest.arch, contents.manifest.num_cu)
    winners = {winner.problem.key: winner for winner in contents.manifest.winners}
    resizable, binaries, errors = list(contents.manifest.dynamic), dict(contents.binaries), []
    with CompilePool() as pool:
        chosen = []
        for request in (request for request in workload if request.problem.key not in winners):
            try:
                candidate = choose(store, request.problem, target, Limits(dynamic=dynamic)).candidates[0]
                chosen.append(
                    (request, candidate, [pool.submit(build, target) for build in candidate.plan.builds])
                )
            except RefusedError as error:
                errors.append(Error(where=request.where, message=str(error)))
        for request, candidate, builds in chosen:
            try:
                objects = [build.result() for build in builds]
            except CompileError as error:
                errors.append(
                    Error(where=request.where, message=f"{candidate.solver} did not compile: {error}")
                )
                continue
            binaries |= {code.digest: code.binary for code in objects}
            winners[request.problem.key] = winner = _winner(request.problem, candidate, objects)
            if is_dynamic(winner.solver):
                resizable.append(replace(winner, fingerprint=fingerprint(winner.plan, target)))
    if not winners:
        raise RefusedError(f"no problem has a kernel: {errors[0].message}")
    manifest = replace(contents.manifest, winners=_by_key(winners.values()), dynamic=_by_key(resizable))
    return _with_formulas(Contents(manifest, binaries)), errors


def _with_formulas(contents: Contents) -> Contents:
    """So that the dynamic kernels run other sizes in any later release, whatever becomes of their solvers."""
    manifest = contents.manifest
    target = Target.parse(manifest.arch, manifest.num_cu)
    dynamic = tuple(with_formula(winner, target) for winner in manifest.dynamic)
    return replace(contents, manifest=replace(manifest, dynamic=dynamic))


def _by_key(winners: Iterable[Winner]) -> tuple[Winner, ...]:
    """Those of one problem keep their order."""
    return tuple(sorted(winners, key=lambda winner: winner.problem.key))


def _one_card(store: Store, selection: Selection, workload: Sequence[Request] | None) -> list[Tuning]:
    tunings = selection.tunings(store)
    if workload is not None:
        keys = {request.problem.key for request in workload}
        tunings = [tuning for tuning in tunings if tuning.key in keys]
    if len(cards := sorted({tuning.card for tuning in tunings})) > 1:
        choices = ", ".join(f"{card.arch}/{card.num_cu} ({card.name})" for card in cards)
        raise RefusedError(f"a bundle is for one device; give the arch, CUs or model of one of: {choices}")
    return tunings


def _winner(
    problem: Problem,
    candidate: Candidate,
    objects: Iterable[CodeObject],
    time_ms: float | None = None,
    baseline: Baseline | None = None,
) -> Winner:
    return Winner(
        problem=Signature.of(problem),
        solver=candidate.solver,
        params=candidate.params,
        time_ms=time_ms,
        vendor_is_faster=bool(baseline and time_ms and baseline.beats(time_ms)),
        plan=candidate.plan,
        objects=tuple(code.digest for code in objects),
        vendor_ms=baseline.measurement.time_ms if baseline else None,
    )


def save_as_c(contents: Contents, out: str) -> list[Path]:
    """Write NAME.h and NAME.c, given either or NAME; or into a folder, as kernels.h and kernels.c."""
    path = folder / "kernels" if (folder := as_folder(out)) else Path(out)
    name = path.name.removesuffix(".c").removesuffix(".h")
    paths = [path.with_name(name + suffix) for suffix in (".h", ".c")]
    manifest = contents.manifest
    fastest = {winner.problem.key: winner for winner in reversed(manifest.dynamic)}
    target = Target.parse(manifest.arch, manifest.num_cu)
    dynamic = [
        traced(winner, target) for winner in _by_key(fastest.values()) if layer_of(winner.problem.problem())
    ]
    for each, text in zip(paths, c.render(contents, dynamic, name), strict=True):
        with atomic(each) as file:
            file.write(text)
    return paths


def save(contents: Contents, out: str) -> Path:
    """Write a bundle to a file, or into a folder under its arch's name."""
    path = folder / f"{contents.manifest.arch}.bundle" if (folder := as_folder(out)) else Path(out)
    with atomic(path) as file:
        file.buffer.write(contents.pack())
    return path
