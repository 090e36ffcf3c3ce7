from dataclasses import replace
from datetime import timedelta

from tests.db.helpers import CODE, outcome


def test_objects_are_a_cache_and_only_unused_ones_are_pruned(store, tuning):
    spare = replace(CODE, binary=b"spare")
    for key, code in {"a": CODE, "b": CODE, "c": spare}.items():
        store.objects.put(key, code)
    store.record(tuning, outcome("A", 1))
    assert [store.objects.get(key) for key in "abcd"] == [CODE, CODE, spare, None]
    assert store.objects.prune(timedelta(days=1)) == 0
    assert store.objects.prune(timedelta()) == 1
    assert [store.objects.get(key) for key in "ac"] == [CODE, None]
