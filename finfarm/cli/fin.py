"""`finfarm fin`."""

from math import inf
from typing import Annotated

import typer

from finfarm.cli.options import Db, Strict

app = typer.Typer()


@app.command()
def fin(
    source: Annotated[
        str, typer.Option("-i", "--input", metavar="IN", help="Fin jobs; - is standard input.")
    ],
    out: Annotated[
        str, typer.Option("-o", "--output", metavar="OUT", help="The results; - is standard output.")
    ],
    budget: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", show_default=False, help="For each evaluate step. By default all is tried."
        ),
    ] = inf,
    db: Db = None,
    strict: Strict = False,
) -> None:
    """Stand in for Fin.

    OUT is valid JSON after every job, and a failed job's element has "error".
    """
    import traceback
    from contextlib import closing
    from dataclasses import replace

    from finfarm.cli import report
    from finfarm.core import RefusedError
    from finfarm.db import Store
    from finfarm.formats import read_inputs
    from finfarm.formats.output import GrowingList
    from finfarm.jobs.fin.steps import HEADER, Fin, failed_output
    from finfarm.jobs.results import Error
    from finfarm.jobs.tune.tuner import check_budget
    from finfarm.tuning.compiler import CompilePool
    from finfarm.tuning.evaluator import Evaluator

    check_budget(budget)
    reading = read_inputs([source])
    if not reading.jobs and reading.errors and not reading.requests:
        raise report.NothingUsableError(reading.errors)
    if not reading.jobs:
        raise RefusedError(f"{source} is not Fin JSON; `finfarm tune` takes driver commands")

    failed = False
    with Store(db) as store, CompilePool() as pool, Evaluator() as evaluator:
        runner = Fin(store, pool, evaluator, trusted=True, budget=budget)
        with closing(GrowingList(out)) as outputs:
            outputs.append(HEADER)
            for job in reading.jobs:
                try:
                    output = runner.run(
                        replace(job, error="; ".join(job.notes)) if strict and job.notes else job
                    )
                except Exception as error:  # a fault in a solver, say: the other jobs still run
                    traceback.print_exc()
                    output = failed_output(job.raw, f"internal error: {error!r}")
                outputs.append(output)
                for note in output.get("notes", ()):
                    report.note(job.where, note)
                if "error" in output:
                    report.complain(Error(where=job.where, message=output["error"]))
                    failed = True
    if failed:
        raise typer.Exit(report.FAILED)
