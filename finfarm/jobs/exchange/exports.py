"""Exporting results as MIOpen's text databases, or as CSV."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from typing import Literal, NamedTuple, TextIO

from pydantic import BaseModel, Field

from finfarm.core import RefusedError
from finfarm.core.registry import operation_of, parse_key
from finfarm.db import PerfRow, Store, Tuning
from finfarm.formats import command
from finfarm.formats.chips import Chip, FileName, Kind, named_chip
from finfarm.formats.dbcsv import write_csv
from finfarm.formats.dbtext import Line, Timing
from finfarm.formats.output import as_folder, atomic
from finfarm.jobs.exchange.selection import Selection
from finfarm.jobs.fin.naming import algorithm, params_text
from finfarm.jobs.results import Error, Printable
from finfarm.jobs.staleness import is_fresh
from finfarm.solvers import registry

Format = Literal["fdb", "perfdb", "csv"]
Source = Literal["measured", "imported"]


class Written(BaseModel):
    file: Printable
    rows: int = Field(description="The solver entries, or a bundle's kernels")


class Exports(BaseModel):
    results: list[Written] = []
    errors: list[Error] = []


class Ranking(NamedTuple):
    tuning: Tuning
    rows: list[PerfRow]  # each solver's fastest that is not stale

    @property
    def chip(self) -> Chip:
        return Chip(self.tuning.card.arch, self.tuning.card.num_cu)


@dataclass(frozen=True)
class Export:
    """The rows that pass some filters: each solver's fastest fresh kernel, and all that was imported."""

    store: Store
    selection: Selection
    source: Source | None = None

    def chips(self, form: Format) -> list[Chip]:
        """Those that have rows of this kind."""
        held = self.store.imported.chips(None if form == "csv" else form) if self._takes_imported else []
        chips = sorted({*filter(self.selection.wants, held), *(each.chip for each in self._measured)})
        if not chips:
            raise self.selection.lacks("results to export")
        return chips

    def only_chip(self, kind: Kind) -> Chip:
        if len(chips := self.chips(kind)) > 1:
            choices = ", ".join(map(str, chips))
            raise RefusedError(f"a text database is for one chip; give the arch and CUs of one of: {choices}")
        return chips[0]

    def write(self, form: Format, out: TextIO, chip: Chip | None = None) -> int:
        """Write one file, and give the number of its rows. A text database holds one chip's."""
        if form == "csv":
            return write_csv(chain.from_iterable(map(self._table, self.chips(form))), out)
        rows = 0
        for line in self._lines(chip or self.only_chip(form), form):
            out.write(f"{line}\n")
            rows += len(line.values)
        return rows

    def save(self, form: Format, out: str) -> dict[Path, int]:
        """Write a file, or into a folder one for each chip, named as MIOpen does. Gives the rows of each."""
        if folder := as_folder(out):
            names = (
                {"finfarm.csv": None} if form == "csv" else {self._name(c, form): c for c in self.chips(form)}
            )
            return {folder / name: self._save(form, folder / name, chip) for name, chip in names.items()}
        path, selection = Path(out), self.selection
        arch, num_cu = named_chip(path.name)
        if arch and not selection.arch:
            selection = replace(selection, arch=arch, num_cu=selection.num_cu or num_cu)
        return {path: replace(self, selection=selection)._save(form, path, None)}

    def _name(self, chip: Chip, kind: Kind) -> str:
        """In the newer of MIOpen's forms, if an imported file had it."""
        newer = [name.base for name in self.store.imported.file_names(chip) if name.base in chip.bases[1:]]
        return FileName(newer[0]).of_kind(kind) if newer else chip.file_name(kind)

    def _save(self, form: Format, path: Path, chip: Chip | None) -> int:
        with atomic(path) as file:
            return self.write(form, file, chip)

    @property
    def _takes_imported(self) -> bool:
        """Imported rows belong to no model and no campaign."""
        return self.source != "measured" and self.selection.model is None and self.selection.campaign is None

    @cached_property
    def _measured(self) -> list[Ranking]:
        found = []
        for tuning in self.selection.tunings(self.store) if self.source != "imported" else ():
            leaders: dict[str, PerfRow] = {}
            for row in self.store.rows(tuning):
                timed = row.measurement.servable and row.solver not in leaders
                if timed and is_fresh(row, tuning.problem, tuning.card.target):
                    leaders[row.solver] = row
            found += [Ranking(tuning, list(leaders.values()))] if leaders else []
        return found

    def _rankings(self, chip: Chip) -> list[Ranking]:
        return [each for each in self._measured if each.chip == chip]

    def _imported(self, chip: Chip, kind: Kind | None = None) -> Iterator[Line]:
        return self.store.imported.lines(chip, kind) if self._takes_imported else iter(())

    def _lines(self, chip: Chip, kind: Kind) -> Iterator[Line]:
        if len(models := {each.tuning.card.name for each in self._rankings(chip)}) > 1:
            raise RefusedError(
                f"{chip} was measured on several models; give one of: {', '.join(sorted(models))}"
            )
        measured: dict[str, dict[str, str]] = {}
        for tuning, rows in self._rankings(chip):
            if kind == "fdb":
                measured[tuning.problem.key] = {row.solver: str(_timing(tuning, row)) for row in rows}
            else:  # where two problems share a perf-db key, the second takes the older and exact one
                key = operation_of(tuning.problem).perf_key(tuning.problem)
                key = tuning.problem.key if key in measured else key
                measured[key] = {row.solver: params_text(row.params) for row in rows if row.params}
        for line in self._imported(chip, kind):
            yield line._replace(values=line.values | measured.pop(line.key, {}))
        yield from (Line(kind, chip, key, values) for key, values in sorted(measured.items()) if values)

    def _table(self, chip: Chip) -> Iterator[dict[str, object]]:
        for key, lines in groupby(self._imported(chip), attrgetter("key")):
            shared = {"source": "imported", **chip._asdict(), "key": key}
            with suppress(RefusedError):  # a key that names no problem of ours has no command
                shared["command"] = command(parse_key(key))
            solvers: dict[str, dict[str, object]] = {}
            for line in lines:
                for solver, value in line.values.items():
                    cells = Timing.of(value)._asdict() if line.kind == "fdb" else {"params": value}
                    solvers.setdefault(solver, {"solver": solver, **shared}).update(cells)
            yield from solvers.values()
        for tuning, rows in self._rankings(chip):
            shared = {"source": "measured", **chip._asdict(), "device": tuning.card.name}
            shared |= {"key": tuning.problem.key, "command": command(tuning.problem)}
            for row in rows:
                kernel = {"solver": row.solver, "params": params_text(row.params)}
                yield {**shared, **kernel, **_timing(tuning, row)._asdict()}


def _timing(tuning: Tuning, row: PerfRow) -> Timing:
    return Timing(
        row.measurement.time_ms or 0, row.workspace, algorithm(registry()[row.solver], tuning.problem)
    )
