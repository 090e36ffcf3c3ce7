"""A damaged kernel never runs and is never exported, and the next `tune` repairs it."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

import finfarm
from finfarm.backends.base import CodeObject, Resources
from finfarm.db import Store
from finfarm.jobs.exchange.bundling import pack
from finfarm.tuning.compiler import FolderCache

COMMAND = "conv -n 1 -c 3 -H 2 -W 2 -k 1 -y 1 -x 1 -F 1"
ONES = {"x": np.ones((1, 3, 2, 2), np.float32), "w": np.ones((1, 3, 1, 1), np.float32)}
DAMAGE = {
    "binary": "UPDATE code_objects SET binary = flipped(binary)",
    "its digest": "UPDATE code_objects SET digest = 'x' || substr(digest, 2)",
    "a row's digest": "UPDATE perf_objects SET digest = 'x' || substr(digest, 2)",
    "a row's link": "DELETE FROM perf_objects",
}


def flipped(data, at=1000):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage", [pytest.param(name, marks=[] if name == "binary" else pytest.mark.slow) for name in DAMAGE]
)
def test_the_database(damage, tmp_path):
    db = tmp_path / "finfarm.db"
    finfarm.tune(COMMAND, budget=0.001, solvers="ConvDirect", db=db)
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.create_function("flipped", 1, flipped)
        connection.execute(DAMAGE[damage])

    refusal = "code object .*of ConvDirect for 3-2-2-1x1-1-.* is (damaged|missing)"
    with pytest.raises(finfarm.RefusedError, match=refusal):
        finfarm.run(COMMAND, db=db, **ONES)
    with Store(db) as store, pytest.raises(finfarm.RefusedError, match=refusal):
        pack(store, store.tunings())

    finfarm.tune(COMMAND, budget=0.001, solvers="ConvDirect", db=db)
    assert (finfarm.run(COMMAND, db=db, **ONES)["y"] == 3).all()


def test_any_flipped_bit_in_the_compile_cache_is_a_miss_and_so_is_another_keys_entry(tmp_path):
    cache, code = (
        FolderCache(tmp_path),
        CodeObject(b"\x7fELF\n", "gfx942", (Resources("a", 40, 0, 8),), "cc 1"),
    )
    cache.put("key", code)
    entry = (tmp_path / "key").read_bytes()
    (tmp_path / "other").write_bytes(entry)
    assert (cache.get("key"), cache.get("other")) == (code, None)
    for at in range(len(entry)):
        (tmp_path / "key").write_bytes(flipped(entry, at))
        assert cache.get("key") is None
