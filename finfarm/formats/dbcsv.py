"""Results as CSV: one row for each solver of each key."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import dropwhile
from typing import TextIO

from finfarm.core import RefusedError
from finfarm.core.errors import shown
from finfarm.formats.chips import chip_for
from finfarm.formats.dbtext import Line, add_value, checked_key, kind_of_fault
from finfarm.formats.records import Fault
from finfarm.operations.fields import whole

COLUMNS = (
    *("source", "arch", "num_cu", "device", "key", "command"),
    *("solver", "params", "time_ms", "workspace", "algorithm"),
)
_NEEDED = ("arch", "num_cu", "key", "solver")
_HEADER = re.compile(r"^(?=.{0,200}\bnum[_ ]cu\b)(?=.{0,200}\bsolver\b)", re.IGNORECASE | re.MULTILINE)
_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_FORMULA = tuple("=+-@\t\r'")


def write_csv(rows: Iterable[dict[str, object]], out: TextIO) -> int:
    """Gives the number of rows. Text that looks like a formula gets a quote, which reading removes."""
    writer = csv.writer(out)
    writer.writerow(COLUMNS)
    count = 0
    for row in rows:
        count += 1
        cells = (row.get(column) for column in COLUMNS)
        writer.writerow(f"'{c}" if isinstance(c, str) and c.startswith(_FORMULA) else c for c in cells)
    return count


def is_csv(sample: str) -> bool:
    return bool(_HEADER.search(sample))


def read_csv(lines: Iterable[str], name: str) -> Iterator[Line | Fault]:
    numbered = dropwhile(lambda pair: not is_csv(pair[1]), enumerate(lines, 1))
    start, header = next(numbered)
    delimiter = max(",;\t", key=header.count)
    columns = [
        column.strip().lower().replace(" ", "_")
        for column in next(csv.reader([header[:4096]], delimiter=delimiter))
    ]
    if missing := [column for column in _NEEDED if column not in columns]:
        raise RefusedError(f"the CSV file has no column {', '.join(missing)}")
    reader = csv.reader((text for _, text in numbered), delimiter=delimiter)
    try:
        for cells in reader:
            try:
                if any(cell.strip() for cell in cells):
                    yield from _lines(columns, cells, decimal_comma=delimiter == ";")
            except RefusedError as error:
                yield Fault(f"{name}:{start + reader.line_num}", str(error), kind_of_fault(error))
    except csv.Error as error:
        yield Fault(f"{name}:{start + reader.line_num}", f"the rest cannot be read as CSV: {error}")


def _lines(columns: list[str], cells: list[str], decimal_comma: bool) -> Iterator[Line]:
    if len(cells) < len(columns) or any(cells[len(columns) :]):
        raise RefusedError(f"the row has {len(cells)} cells, and the header {len(columns)}")
    row = dict.fromkeys(COLUMNS, "") | {
        column: cell.strip().removeprefix("'") for column, cell in zip(columns, cells, strict=False)
    }
    chip, key = chip_for("", row["arch"], whole(row["num_cu"], "num_cu")), checked_key(row["key"])
    if not row["time_ms"] and not row["params"]:
        raise RefusedError("the row has neither a time nor parameters")
    if row["time_ms"]:
        line = Line("fdb", chip, key, {})
        time_ms = row["time_ms"].replace(",", ".") if decimal_comma else row["time_ms"]
        if not _NUMBER.fullmatch(time_ms):
            raise RefusedError(f"time_ms must be a number, not {shown(row['time_ms'])}")
        workspace = whole(row["workspace"], "workspace")
        add_value(line, row["solver"], f"{time_ms},{workspace},{row['algorithm']}")
        yield line
    if row["params"]:
        line = Line("perfdb", chip, key, {})
        add_value(line, row["solver"], row["params"])
        yield line
