"""Exporting into MIOpen's user database folder, under the names that it reads there."""

import re
from pathlib import Path

from finfarm.core import RefusedError
from finfarm.core.errors import shown
from finfarm.db import Store
from finfarm.formats.chips import Chip, FileName, Kind
from finfarm.formats.output import atomic
from finfarm.formats.text import decoded
from finfarm.jobs.exchange.selection import Selection
from finfarm.solvers import registry


def save(store: Store, selection: Selection, kind: Kind, out: str, version: str | None) -> dict[Path, int]:
    """Merge the imported rows into a folder's files. Gives the rows written to each.

    finfarm's own solvers are left out: MIOpen cannot run them, and a user's key hides the system database's.
    """
    chips = [chip for chip in store.imported.chips(kind) if selection.wants(chip)]
    if not chips:
        raise selection.lacks(f"imported {kind} rows to export")
    folder = Path(out).expanduser()
    files = {folder / name.of_kind(kind): chip for chip in chips for name in _names(store, chip, version)}
    folder.mkdir(parents=True, exist_ok=True)
    return {path: _merge(store, chip, kind, path) for path, chip in files.items()}


def _names(store: Store, chip: Chip, version: str | None) -> list[FileName]:
    imported = store.imported.file_names(chip)
    if version is None:
        if names := [name for name in imported if name.version]:
            return names
        raise RefusedError(
            f"no imported file for {chip} had MIOpen's version in its name: give --miopen-version, "
            "as in 3_5_2_9d056e8e328"
        )
    if not (match := re.fullmatch(r"(?:HIP\.)?(\d[\w.]{0,99})", version, re.ASCII)):
        raise RefusedError(f"MIOpen's version looks like 3_5_2_9d056e8e328, not {shown(version)}")
    # That version may use either form of the name.
    bases = dict.fromkeys([*(name.base for name in imported), *chip.bases])
    return [FileName(base, f"HIP.{match[1].replace('.', '_')}") for base in bases]


def _merge(store: Store, chip: Chip, kind: Kind, path: Path) -> int:
    """What the file already holds stays, even if finfarm cannot read it, unless the store has that solver and key."""
    items, rows, ours = _held(path), 0, registry()
    for line in store.imported.lines(chip, kind):
        if new := {
            solver: f"{solver}:{value}" for solver, value in line.values.items() if solver not in ours
        }:
            items.setdefault(line.key, {}).update(new)
            rows += len(new)
    with atomic(path) as file:
        file.writelines(f"{key}={';'.join(values.values())}\n" for key, values in items.items())
    return rows


def _held(path: Path) -> dict[str, dict[str, str]]:
    """A file's items as they are written, by key and solver."""
    if not path.is_file():
        return {}
    with path.open("rb") as binary:
        lines = (line.strip().partition("=") for line in decoded(binary))
        return {
            key: {item.partition(":")[0]: item for item in items.split(";")}
            for key, _, items in lines
            if items
        }
