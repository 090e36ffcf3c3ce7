from finfarm.db.stamps import read_stamps
from tests.db.helpers import CONV, outcome


def test_a_verdict_changes_only_the_stamp_of_its_own_arch_and_key(store, tuning):
    wanted = {("gfx942", CONV.key), ("gfx90a", CONV.key), *(("gfx942", str(n)) for n in range(40_000))}
    before = read_stamps(store.engine, wanted)  # more keys than SQLite takes parameters
    store.record(tuning, outcome("A", 1))
    after = read_stamps(store.engine, wanted)
    assert [pair for pair in wanted if before[pair] != after[pair]] == [("gfx942", CONV.key)]
