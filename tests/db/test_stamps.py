import re

import pytest

from finfarm.db import Store
from finfarm.db.stamps import prefer_indexes, read_stamps
from finfarm.formats.chips import Chip
from tests.db.helpers import CONV, outcome


def test_a_verdict_changes_only_the_stamp_of_its_own_arch_and_key(store, tuning):
    wanted = {("gfx942", CONV.key), ("gfx90a", CONV.key), *(("gfx942", str(n)) for n in range(40_000))}
    before = read_stamps(store.engine, wanted)  # more keys than SQLite takes parameters
    store.record(tuning, outcome("A", 1))
    after = read_stamps(store.engine, wanted)
    assert [pair for pair in wanted if before[pair] != after[pair]] == [("gfx942", CONV.key)]


@pytest.mark.slow
@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_plans_that_were_made_for_an_empty_table_find_imported_keys_by_index(store):
    with Store(store.url, reader=True) as reader:
        prefer_indexes(reader.engine)
        for _ in range(10):  # the driver prepares a statement that is repeated
            read_stamps(reader.engine, [("gfx942", "a")])
            reader.imported.under(["a", "b"], Chip("gfx942", 304))
        with reader.engine.connect() as connection:
            run = connection.exec_driver_sql
            prepared = run("SELECT name, cardinality(parameter_types) FROM pg_prepared_statements").all()
            plans = [
                " ".join(run(f"EXPLAIN EXECUTE {name}({', '.join(['NULL'] * count)})").scalars())
                for name, count in prepared
            ]
    conditions = [re.search(r"pk_imported .*?Index Cond: \(*(\w+)", plan) for plan in plans]
    assert [each[1] for each in conditions if each] == ["key", "key"]
