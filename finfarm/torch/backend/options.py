"""The backend's `options`, and the tuning that they ask for."""

import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

import finfarm
from finfarm.core import RefusedError
from finfarm.runtime import internals
from finfarm.torch import router, winners
from finfarm.torch.winners import Location

SECONDS_A_PROBLEM = 1.0  # on average, unless a budget is given


@dataclass(frozen=True)
class Options:
    db: Location = None
    bundle: Location = None
    server: str | None = None
    budget: float | None = None  # seconds a problem; 0 tunes nothing
    total_budget: float | None = None  # for each round of tuning of one graph
    baseline: bool | None = None  # by default on a GPU; the CPU's times rank nothing
    strict: bool = False

    @staticmethod
    def split(given: Mapping[str, Any], mode: str | None) -> tuple["Options", dict[str, Any]]:
        """finfarm's, and Inductor's."""
        names, known = [field.name for field in fields(Options)], internals.inductor_settings(mode)
        theirs = {name.replace("-", "_"): value for name, value in given.items() if name not in names}
        if unknown := sorted(theirs.keys() - known.keys()):
            raise RefusedError(
                f"{unknown[0]} is not an option of Inductor's or of finfarm's ({', '.join(names)})"
            )
        return Options(**{name: given[name] for name in names if name in given}), theirs

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.db, self.bundle, self.server)) > 1:
            raise RefusedError("give at most one of the options db, bundle and server")
        for name, seconds in {"budget": self.budget, "total_budget": self.total_budget}.items():
            if seconds is not None and not (isinstance(seconds, int | float) and seconds >= 0):
                raise RefusedError(f"the option {name} must be 0 seconds or more, not {seconds!r}")
            if seconds and self.bundle is not None:
                raise RefusedError(f"a bundle cannot be tuned further, so it takes no {name}")
        if self.server is not None and self.total_budget:
            raise RefusedError("a farm takes a budget, but no total_budget")

    @property
    def tunes(self) -> bool:
        return self.bundle is None and self.budget != 0 and self.total_budget != 0

    def serve_winners(self, place: torch.device) -> None:
        if self.server is None:
            return router.use(winners.source(self.db, self.bundle))
        try:
            router.use(self._download(place))
        except RefusedError:  # it may have no winners yet; tuning will meet any other fault again
            if not self.tunes:
                raise

    def tune(self, commands: Sequence[str], place: torch.device, dynamic: bool) -> None:
        """A problem that several layers have is listed as often, which earns it more of a total budget."""
        from finfarm.jobs.solvers import solver_names  # a bundle's user never loads the tuner's modules

        device = winners.device_name(place)
        baseline = place.type != "cpu" if self.baseline is None else self.baseline
        if self.server is None:
            total = self.total_budget or (None if self.budget else SECONDS_A_PROBLEM * len(set(commands)))
            limits: dict[str, Any] = {"budget": self.budget, "total_budget": total}
            report = finfarm.tune(
                *commands, **limits, baseline=baseline, dynamic=dynamic, device=device, db=self.db
            )
        else:
            target, budget = winners.device_info(device).target, self.budget or SECONDS_A_PROBLEM
            with finfarm.Client(self.server) as client:
                card: dict[str, Any] = {"arch": target.arch, "num_cu": target.num_cu}
                solvers = solver_names((), dynamic)
                report = client.tune(*commands, **card, budget=budget, solvers=solvers, baseline=baseline)
        for error in report.errors:
            print(f"finfarm: {error.where}: {error.message}", file=sys.stderr)
        self.serve_winners(place)

    def _download(self, place: torch.device) -> winners.Source:
        info = winners.device_info(winners.device_name(place))
        with finfarm.Client(self.server) as client, tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "winners.bundle")
            client.bundle(path, arch=info.target.arch, num_cu=info.target.num_cu, model=info.name)
            return winners.File(path, self.server)
