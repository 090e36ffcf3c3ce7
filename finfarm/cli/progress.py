"""A tuning's progress on stderr: a live line on a terminal, and a line for each problem in a log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from finfarm.cli.tables import duration
from finfarm.formats import Request
from finfarm.jobs.tune.tuner import Watch
from finfarm.tuning.records import Outcome


@contextmanager
def progress(total: int | None) -> Iterator[Callable[[Request], Watch]]:
    """Gives a function that is called as each problem starts."""
    console = Console(stderr=True, markup=False, highlight=False)
    columns = (
        BarColumn(20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    numbers: dict[int, int] = {}
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total)

        def start(request: Request) -> Watch:
            key, number = request.problem.key, numbers.setdefault(id(request), len(numbers) + 1)
            bar.update(task, completed=len(numbers) - 1, description=key)
            times: dict[str, float] = {}
            said = set()

            def watch(outcome: Outcome | None) -> None:
                state = "tuning" if outcome else "waiting for another process that is tuning"
                if not console.is_terminal and state not in said:
                    said.add(state)
                    console.print(f"[{number}/{total or '?'}] {state} {key}", soft_wrap=True)
                detail = ""
                if outcome:
                    candidate = outcome.candidate
                    times[f"{candidate.solver}{candidate.params}"] = outcome.ms
                    best = min(times.values())
                    detail = f": {len(times)} tried" + (f", best {duration(best)}" if best < inf else "")
                bar.update(task, description=f"{state} {key}{detail}")

            return watch

        yield start
