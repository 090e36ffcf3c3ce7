"""A tuning's progress on stderr: a live line on a terminal, and on request a line for each problem in a log."""

from math import inf
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from finfarm.formats import Request
from finfarm.jobs.tune.tuner import Watch
from finfarm.tuning.records import Outcome


class TuningProgress:
    """Call it as work on a problem starts, from any thread."""

    def __init__(self, total: int | None, *, log: bool = False) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False)
        live = self._console.is_terminal or self._console.is_jupyter
        self._total, self._log = total, log and not live
        text = TextColumn("{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True))
        columns = (BarColumn(12), MofNCompleteColumn(), TimeElapsedColumn(), text)
        self._bar = Progress(*columns, console=self._console, transient=True, expand=True, disable=not live)
        self._task = self._bar.add_task("", total=total)
        self._numbers: dict[str, int] = {}

    def __enter__(self) -> Self:
        self._bar.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.__exit__(None, None, None)

    def advance(self) -> None:
        self._bar.advance(self._task)

    def __call__(self, request: Request) -> Watch:
        key = request.problem.key
        number = self._numbers.setdefault(key, len(self._numbers) + 1)
        self._bar.update(self._task, description=key)
        times: dict[str, float] = {}
        said = set()

        def watch(outcome: Outcome | None) -> None:
            state = "tuning" if outcome else "waiting for another process that is tuning"
            if self._log and state not in said:
                said.add(state)
                self._console.print(f"[{number}/{self._total or '?'}] {state} {key}", soft_wrap=True)
            detail = ""
            if outcome:
                times[f"{outcome.candidate.solver}{outcome.candidate.params}"] = outcome.ms
                best = min(times.values())
                detail = f"{len(times)} tried" + (f", best {1000 * best:,.1f} µs: " if best < inf else ": ")
            self._bar.update(self._task, description=f"{detail}{state} {key}")

        return watch
