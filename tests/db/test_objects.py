from dataclasses import replace
from datetime import timedelta

import pytest
from sqlalchemy import update

from finfarm.core import RefusedError
from finfarm.db.schema import code_objects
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


DAMAGE = {
    "a flipped bit": update(code_objects).values(binary=b"\x7fELF\1"),
    "a cut binary": update(code_objects).values(binary=b""),
    "broken JSON": update(code_objects).values(kernels=[{"kernal": "a"}]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_object_is_refused_by_name_until_it_is_stored_again(store, tuning, damage):
    store.objects.put("a", CODE)
    store.record(tuning, kept := outcome("A", 1))
    (row,) = store.rows(tuning)
    with store.write() as connection:
        connection.execute(DAMAGE[damage])

    assert store.objects.get("a") is store.objects.with_digest(CODE.digest) is None
    assert store.objects.intact({row.id: kept.candidate.plan}) == {}
    with pytest.raises(RefusedError, match=f"{CODE.digest[:16]} of A for {tuning.key} is damaged"):
        store.objects.of_rows([row.id])

    store.objects.put("a", CODE)
    assert store.objects.get("a") == store.objects.with_digest(CODE.digest) == CODE
    assert store.objects.intact({row.id: kept.candidate.plan}) == {row.id: (CODE,)}


def test_a_key_goes_to_the_object_that_was_built_last(store):
    for code in (CODE, other := replace(CODE, binary=b"other")):
        store.objects.put("a", code)
    assert store.objects.get("a") == other
