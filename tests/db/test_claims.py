import time

import pytest
from sqlalchemy import select, update

from finfarm.db import claims
from finfarm.db.schema import tunings


def holder(store):
    with store.engine.connect() as connection:
        return connection.scalar(select(tunings.c.claim))


def test_a_live_holder_keeps_its_claim_past_the_lease(store, tuning, monkeypatch):
    monkeypatch.setattr(claims, "LEASE_SECONDS", 1)
    end = time.monotonic() + 1.5

    def lose_patience():
        if time.monotonic() > end:
            raise TimeoutError

    with store.claim(tuning, pytest.fail), pytest.raises(TimeoutError), store.claim(tuning, lose_patience):
        pass
    assert holder(store) is None


def test_a_dead_holders_claim_is_taken_over(store, tuning, monkeypatch):
    monkeypatch.setattr(claims, "LEASE_SECONDS", 0.1)
    with store.write() as connection:
        connection.execute(update(tunings).values(claim="dead:7"))
    waits = []
    with store.claim(tuning, lambda: waits.append(1)):
        assert waits and holder(store) not in ("dead:7", None)


def test_a_holder_that_was_replaced_does_not_release_its_successor(store, tuning):
    with store.claim(tuning, pytest.fail), store.write() as connection:
        connection.execute(update(tunings).values(claim="successor"))
    assert holder(store) == "successor"
