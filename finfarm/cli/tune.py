"""`finfarm tune`."""

from math import inf
from typing import Annotated

import typer
from typer import Option

from finfarm.cli.options import Arch, Db, Dynamic, Json, NumCu, OptionalInputs, Solvers, Strict

app = typer.Typer()


@app.command()
def tune(
    inputs: OptionalInputs = None,
    budget: Annotated[
        float | None, Option(metavar="SECONDS", help="For each problem, earlier runs included. [default: 5]")
    ] = None,
    total_budget: Annotated[
        float | None, Option(metavar="SECONDS", help="For all problems, spent where there is most to gain.")
    ] = None,
    exhaustive: Annotated[bool, Option("--exhaustive", help="Try every configuration.")] = False,
    stale: Annotated[
        bool,
        Option(
            "--stale",
            help="Redo only what a change of kernel, toolchain or verifier affects. Needs no INPUT.",
        ),
    ] = False,
    retry: Annotated[bool, Option("--retry", help="Try the candidates that failed again.")] = False,
    baseline: Annotated[
        bool, Option("--baseline", help="Verify and time the vendor's library too. Needs PyTorch.")
    ] = False,
    solver: Solvers = None,
    dynamic: Dynamic = False,
    campaign: Annotated[str, Option(metavar="LABEL", help="Measure afresh, under this label.")] = "",
    server: Annotated[
        str | None, Option("--server", metavar="URL", help="Tune on this farm. FINFARM_TOKEN is its token.")
    ] = None,
    priority: Annotated[int, Option(metavar="N", help="With --server: -100 to 100, the highest first.")] = 0,
    wait_for_worker: Annotated[
        bool,
        Option(
            "--wait-for-worker", help="With --server: accept the job though no such worker has joined yet."
        ),
    ] = False,
    arch: Arch = None,
    num_cu: NumCu = None,
    db: Db = None,
    as_json: Json = False,
    strict: Strict = False,
) -> None:
    """Find and store the fastest verified kernel for each problem."""
    from finfarm.cli import report, tables
    from finfarm.cli.inputs import read
    from finfarm.core import RefusedError
    from finfarm.db import Store
    from finfarm.jobs.solvers import solver_names
    from finfarm.jobs.tune.machine import other_gpus
    from finfarm.jobs.tune.progress import TuningProgress
    from finfarm.jobs.tune.tuner import Options, Tuner, problem_budget
    from finfarm.jobs.tune.workload import Workload
    from finfarm.tuning.compiler import CompilePool
    from finfarm.tuning.evaluator import Evaluator

    if not inputs and not stale:
        raise RefusedError("give an INPUT to tune, or --stale")
    if dynamic:
        solver = list(solver_names(solver or (), dynamic))
    if server is not None:
        if exhaustive or stale or retry or campaign or db or total_budget is not None:
            raise RefusedError(
                "--server takes no --total-budget, --exhaustive, --stale, --retry, --campaign or --db"
            )
        from finfarm.cli.remote import tune_remotely

        options_there = {
            "budget": budget,
            "priority": priority,
            "solvers": solver or (),
            "baseline": baseline,
            "wait_for_worker": wait_for_worker,
        }
        tune_remotely(server, read(inputs or (), strict=strict), arch, num_cu, as_json, **options_there)
    if priority:
        raise RefusedError("--priority orders a farm's jobs, so it needs --server")
    if wait_for_worker:
        raise RefusedError("--wait-for-worker is for a farm's jobs, so it needs --server")
    if exhaustive and (budget is not None or total_budget is not None):
        raise RefusedError("--exhaustive has no budget: give one or the other")
    if stale and total_budget is not None:
        raise RefusedError("--stale takes --budget, not --total-budget")
    budget = inf if exhaustive else budget
    seconds = problem_budget(budget, total_budget)
    options = Options(seconds, solver_names(solver or ()), campaign, baseline=baseline, retry=retry)
    reading = read(inputs, strict=strict) if inputs else None

    status = report.DONE
    with Store(db) as store, CompilePool() as pool, Evaluator() as evaluator:
        workload = Workload(Tuner(store, pool, evaluator), options)
        try:
            workload.tuner.require(arch, num_cu)
            count = len(reading.requests) if reading and not stale else None
            gpus = other_gpus(workload.tuner, count)
            with gpus as workload.others, TuningProgress(count, log=True) as progress:
                workload.watch, workload.finished = progress, progress.advance
                if stale or reading is None:
                    workload.renew(reading, budget)
                else:
                    workload.tune(reading, total_budget)
        except KeyboardInterrupt:
            typer.echo(
                "Interrupted. What was measured is stored; the same command goes on from there.", err=True
            )
            status = report.INTERRUPTED
    if stale and not status and not workload.report.results and not workload.report.errors:
        typer.echo("Nothing is stale on this device.", err=True)
    report.finish(workload.report, as_json, tables.tuned, status)
