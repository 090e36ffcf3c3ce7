"""`finfarm fin`."""

import sys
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
    """Stand in for Fin. OUT is valid JSON after every job, and a failed job's element has "error"."""
    import traceback
    from contextlib import closing
    from dataclasses import replace

    from finfarm.cli.report import FAILED
    from finfarm.db import Store
    from finfarm.formats import read_inputs
    from finfarm.formats.output import GrowingList
    from finfarm.jobs.fin import Fin, document, failed_output
    from finfarm.problems import RefusedError
    from finfarm.tuning.compiler import CompilePool
    from finfarm.tuning.evaluator import Evaluator

    if not budget > 0:
        raise RefusedError(f"the budget must be above 0 seconds, not {budget}")
    reading = read_inputs([source])
    if not reading.jobs and reading.errors and not reading.requests:
        raise RefusedError(f"{reading.errors[0].where}: {reading.errors[0].message}")
    if not reading.jobs:
        raise RefusedError(f"{source} is not Fin JSON; `finfarm tune` takes driver commands")

    failed = False
    with Store(db) as store, CompilePool() as pool, Evaluator() as evaluator:
        runner = Fin(store, pool, evaluator, trusted=True, budget=budget)
        with closing(GrowingList(out)) as outputs:
            outputs.append(document([])[0])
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
                    print(f"note: {job.where}: {note}", file=sys.stderr)
                if "error" in output:
                    print(f"error: {job.where}: {output['error']}", file=sys.stderr)
                    failed = True
    if failed:
        raise typer.Exit(FAILED)
