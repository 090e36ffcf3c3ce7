"""Reads a find-db, a text or SQLite perf-db, or an exported CSV file, compressed or not."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from io import BufferedReader
from itertools import groupby, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from finfarm.core import RefusedError
from finfarm.formats import dbcsv
from finfarm.formats.chips import Chip, arch_name, chip_for, hip_count
from finfarm.formats.dbtext import Line, add_value, checked_key, kind_of, kind_of_fault, parse_line
from finfarm.formats.records import Fault
from finfarm.formats.text import MAX_LINE, READ_ERRORS, decoded, decompressed, lines_of, wrong_encoding
from finfarm.operations.fields import PERF_COLUMNS, whole

MAX_DATABASE = 2**30
_SAMPLE = 2**16
_SQLITE = "SQLite format 3\0"


def read_database(
    stream: BufferedReader, name: str, arch: str | None = None, num_cu: int | None = None
) -> Iterator[Line | Fault]:
    """The good lines, and a fault for each bad one. `name` is never opened; it may say what the chip is.

    Raises RefusedError if the file as a whole is unusable.
    """
    with TemporaryDirectory(prefix="finfarm-") as folder:
        path = Path(folder, "database")
        _unpack(stream, path)
        with path.open("rb") as binary:
            sample = decoded(binary).read(_SAMPLE)
        if sample.startswith(_SQLITE):
            yield from _only(_sqlite(path, name, arch, num_cu), arch, num_cu)
            return
        with path.open("rb") as binary:
            lines = lines_of(decoded(binary))
            if dbcsv.is_csv(sample):
                yield from _only(dbcsv.read_csv(lines, name), arch, num_cu)
            elif "=" in sample:
                yield from _text(lines, sample, name, arch, num_cu)
            elif not sample.strip():
                raise RefusedError("the file is empty")
            else:
                raise RefusedError(wrong_encoding(sample) or "this is not a find-db or a perf-db")


def _only(rows: Iterator[Line | Fault], arch: str | None, num_cu: int | None) -> Iterator[Line | Fault]:
    """Where each row names its own chip, `arch` and `num_cu` choose among them."""
    wanted = arch and arch_name(arch)
    for row in rows:
        if isinstance(row, Fault) or (
            wanted in (None, row.chip.arch)
            and (num_cu is None or hip_count(row.chip.arch, num_cu) == row.chip.num_cu)
        ):
            yield row


def _unpack(stream: BufferedReader, path: Path) -> None:
    try:
        source = decompressed(stream)
        with path.open("wb") as copy:
            while block := source.read(2**20):
                if copy.tell() + len(block) > MAX_DATABASE:
                    raise RefusedError(f"a database may hold at most {MAX_DATABASE >> 20} MiB, uncompressed")
                copy.write(block)
    except READ_ERRORS as error:
        raise RefusedError(f"cannot be read: {error}") from None


def _text(
    lines: Iterator[str], sample: str, name: str, arch: str | None, num_cu: int | None
) -> Iterator[Line | Fault]:
    kind, chip = kind_of(sample), chip_for(Path(name).name, arch, num_cu)
    for number, text in enumerate(lines, 1):
        text = text.strip().strip("\ufeff\0")
        if not text or text.startswith("#"):
            continue
        try:
            line, causes = parse_line(text, kind, chip)
        except RefusedError as error:
            yield Fault(f"{name}:{number}", str(error), kind_of_fault(error))
            continue
        for fault_kind, alike in groupby(sorted(causes, key=kind_of_fault), kind_of_fault):
            yield Fault(f"{name}:{number}", "; ".join(map(str, islice(alike, 8))), fault_kind)
        if line.values:
            yield line


def _sqlite(path: Path, name: str, arch: str | None, num_cu: int | None) -> Iterator[Line | Fault]:
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
            database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_LINE)
            database.text_factory = lambda raw: raw.decode(errors="replace")
            tables = {table for (table,) in database.execute(_TABLES)}
            if not {"config", "perf_db"} <= tables:
                held = "MIOpen's compiled kernels" if "kern_db" in tables else "no config and perf_db tables"
                raise RefusedError(f"this SQLite file is not a perf-db: it holds {held}")
            columns = {column for _, column, *_ in database.execute("PRAGMA table_info(perf_db)")}
            per_row = "arch" in columns  # the earliest perf-db was one file for all chips
            chip = None if per_row else chip_for(Path(name).name, arch, num_cu)
            for row in database.execute(_ROWS.format("p.arch, p.num_cu" if per_row else "NULL, NULL")):
                try:
                    yield _sqlite_line(row, chip)
                except RefusedError as error:
                    yield Fault(f"{name}: perf_db row {row[0]}", str(error), kind_of_fault(error))
    except (sqlite3.Error, UnicodeDecodeError) as error:  # SQLite's message may quote a damaged schema
        raise RefusedError(f"this SQLite file cannot be read as a perf-db: {error}") from None


def _sqlite_line(row: tuple[Any, ...], chip: Chip | None) -> Line:
    _, solver, params, arch, num_cu, *config = row
    if None in config:
        raise RefusedError("its config row is missing")
    chip = chip or chip_for("", str(arch), whole(num_cu, "num_cu"))
    line = Line("perfdb", chip, checked_key("x".join(map(str, config))), {})
    add_value(line, str(solver or ""), "" if params is None else str(params))
    return line


_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"  # a view could run for ever
_ROWS = (
    f"SELECT p.id, p.solver, p.params, {{}}, {', '.join(f'c.{column}' for column in PERF_COLUMNS)} "
    "FROM perf_db AS p LEFT JOIN config AS c ON c.rowid = p.config"
)
