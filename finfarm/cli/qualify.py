"""`finfarm qualify`."""

from typing import Annotated

import typer

from finfarm.cli.options import OptionalInputs, Solvers

app = typer.Typer()


@app.command()
def qualify(
    inputs: OptionalInputs = None,
    count: Annotated[int, typer.Option(min=1, help="Random problems for each solver.")] = 50,
    seed: Annotated[int, typer.Option(help="Another seed gives other problems.")] = 0,
    solver: Solvers = None,
) -> None:
    """Check every solver on this device: on random shapes and configurations, or on INPUT with its default."""
    from collections import Counter

    from finfarm.cli import report
    from finfarm.jobs.qualify import qualify as run

    passed, failed = Counter[str](), Counter[str]()
    for name, failure in run(inputs or [], solver or [], seed, count):
        (failed if failure else passed)[name] += 1
        if failure:
            print(f"FAILED {name} {failure}", flush=True)
    for name in sorted(passed + failed):
        print(f"{name:<24} {passed[name]} passed, {failed[name]} failed")
    raise typer.Exit(report.FAILED if failed else report.DONE)
