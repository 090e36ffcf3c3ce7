"""`finfarm fin`, and the executable `finfarm-fin`."""

import sys
from math import inf
from typing import Annotated

import typer

from finfarm.cli.options import Db, Strict

app = typer.Typer()
stand_in = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

NO_OUTPUT = 255  # Fin's status for a missing input. Tuna takes any but 0 for a failure

Source = Annotated[str, typer.Option("-i", "--input", metavar="IN", help="Fin jobs; - is standard input.")]
Out = Annotated[str, typer.Option("-o", "--output", metavar="OUT", help="The results; - is standard output.")]
Budget = Annotated[
    float,
    typer.Option(
        metavar="SECONDS", show_default=False, help="For each evaluate step. By default all is tried."
    ),
]


@app.command()
def fin(source: Source, out: Out, budget: Budget = inf, db: Db = None, strict: Strict = False) -> None:
    """Stand in for Fin.

    OUT is valid JSON after every job, and a failed job's element has "error".
    """
    from finfarm.cli import report

    if not _run(source, out, budget, db, strict, under_tuna=False):
        raise typer.Exit(report.FAILED)


@stand_in.command(context_settings={"help_option_names": ["-h", "--help"]})
def _as_fin(source: Source, out: Out, budget: Budget = inf, db: Db = None) -> None:
    """Stand in for Fin under Tuna: as `finfarm fin`, but the exit status is 0 whenever OUT was written."""
    _run(source, out, budget, db, strict=False, under_tuna=True)


def main(arguments: list[str] | None = None) -> None:
    """The entry point of `finfarm-fin`."""
    from finfarm.cli import report

    try:
        try:
            stand_in(arguments, prog_name="finfarm-fin")
        except Exception as error:
            report.exit_on_error(error, as_json=False)
    except SystemExit as end:
        sys.exit(NO_OUTPUT if end.code == report.UNUSABLE else end.code)


def _run(source: str, out: str, budget: float, db: str | None, strict: bool, under_tuna: bool) -> bool:
    """Whether every job succeeded."""
    import traceback
    from contextlib import closing
    from dataclasses import replace

    from finfarm.cli import report
    from finfarm.core import RefusedError
    from finfarm.db import Store
    from finfarm.formats import read_inputs
    from finfarm.formats.output import GrowingList
    from finfarm.jobs.fin.steps import HEADER, Fin, failed_output
    from finfarm.jobs.fin.tuna import for_tuna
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
                outputs.append(for_tuna(output) if under_tuna else output)
                for note in output.get("notes", ()):
                    report.note(job.where, note)
                if "error" in output:
                    report.print_error(Error(where=job.where, message=output["error"]))
                    failed = True
    return not failed
