"""`finfarm qualify`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from finfarm.cli.options import Json, OptionalInputs, Solvers

app = typer.Typer()


@app.command()
def qualify(
    inputs: OptionalInputs = None,
    count: Annotated[int, typer.Option(min=1, metavar="N", help="Random problems for each solver.")] = 50,
    seed: Annotated[int, typer.Option(metavar="N", help="Another seed gives other problems.")] = 0,
    solver: Solvers = None,
    file: Annotated[
        Path | None,
        typer.Option("--report", metavar="FILE", help="Tune a sample too, and write all to this file."),
    ] = None,
    total_budget: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="With --report: for all of it. [default: 600]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check every solver on this device.

    Verifies random shapes and configurations, each solver's default on INPUT, or the kernels of a bundle.
    Nothing is stored in the database.
    """
    from zipfile import is_zipfile

    from finfarm import __version__
    from finfarm.cli import report, tables
    from finfarm.cli.inputs import read
    from finfarm.core import RefusedError
    from finfarm.formats.output import atomic
    from finfarm.jobs.device_report import SECONDS, DeviceReport, sample
    from finfarm.jobs.qualify import Qualification, check_bundle, check_cases, default_cases, random_rounds
    from finfarm.jobs.solvers import solver_names
    from finfarm.jobs.tune.tuner import check_budget
    from finfarm.runtime.bundle import Contents
    from finfarm.tuning.compiler import CompilePool
    from finfarm.tuning.evaluator import Evaluator
    from finfarm.tuning.sweep import Case

    bundles = [Path(name) for name in inputs or () if os.path.isfile(name) and is_zipfile(name)]  # noqa: PTH113
    if bundles and (file or len(bundles) < len(inputs or ())):
        raise RefusedError("a bundle is checked on its own, without --report or other kinds of INPUT")
    if total_budget is not None and not file:
        raise RefusedError("--total-budget needs --report")
    check_budget(seconds := SECONDS if total_budget is None else total_budget, "total budget")
    names, reading = solver_names(solver or ()), read(inputs) if inputs and not bundles else None
    if reading and reading.errors:
        raise report.NothingUsableError(reading.errors)

    done, whole, status = Qualification(), None, report.DONE
    with CompilePool() as pool, Evaluator() as evaluator:
        target = evaluator.info.target
        rounds: Iterable[list[Case]] = (
            [list(default_cases(evaluator, names, reading.requests))]
            if reading
            else random_rounds(target, names, seed, count)
        )
        if bundles:
            for path in bundles:
                done.count(check_bundle(Contents.read(path), names, evaluator), report.print_error)
        elif file:
            requests = reading.requests if reading else [] if target.platform == "cpu" else sample()
            with atomic(file) as out:
                whole = DeviceReport.begin(evaluator, __version__)
                typer.echo(
                    f"Checking and tuning on {evaluator.info.name}, for about {seconds:g} s.", err=True
                )
                if not requests:
                    whole.notes.append("the sample is too large for the CPU, so nothing was tuned")
                try:
                    whole.fill(rounds, requests, names, seconds, pool, evaluator, report.print_error)
                except KeyboardInterrupt:
                    whole.notes.append("it was interrupted")
                    status = report.INTERRUPTED
                out.write(whole.anonymous_json())
            done = Qualification(results=whole.checks.results, errors=whole.checks.errors + whole.errors)
        else:
            todo = [case for each in rounds for case in each]
            done.count(check_cases(todo, pool, evaluator), report.print_error)
    if not done.results and not status:
        why = (
            "in the bundle" if bundles else f"for {target.arch}, or have no random problems and need an INPUT"
        )
        raise RefusedError(f"nothing was checked: these solvers are not {why}")
    for score in () if as_json else done.results:
        print(f"{score.solver:<24} {score.passed} passed, {score.failed} failed")
    if whole and whole.tuned and not as_json:
        tables.tuned(whole.tuned)
    for text in whole.notes if whole else ():
        report.note(str(file), text)
    report.exit_with(
        done if as_json else None, status=status or (report.FAILED if done.errors else report.DONE)
    )
