"""`finfarm qualify`."""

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
    as_json: Json = False,
) -> None:
    """Check every solver on this device.

    Verifies random shapes and configurations, or each solver's default on INPUT. Nothing is stored.
    """
    from finfarm.cli import report
    from finfarm.cli.inputs import read
    from finfarm.core import RefusedError
    from finfarm.jobs.qualify import default_cases, qualify, random_cases
    from finfarm.jobs.solvers import solver_names
    from finfarm.tuning.compiler import CompilePool
    from finfarm.tuning.evaluator import Evaluator

    names, reading = solver_names(solver or ()), read(inputs) if inputs else None
    if reading and reading.errors:
        raise report.NothingUsableError(reading.errors)
    with CompilePool() as pool, Evaluator() as evaluator:
        if reading:
            todo = list(default_cases(evaluator, names, reading.requests))
        else:
            todo = list(random_cases(evaluator.info.target, names, seed, count))
        if not todo:
            raise RefusedError(f"nothing was checked: these solvers are not for {evaluator.info.target.arch}")
        done = qualify(todo, pool, evaluator, report.complain)
    for score in () if as_json else done.results:
        print(f"{score.solver:<24} {score.passed} passed, {score.failed} failed")
    report.leave(done if as_json else None, status=report.FAILED if done.errors else report.DONE)
