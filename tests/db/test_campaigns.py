import pytest

from finfarm.core import RefusedError
from tests.db.helpers import CONV, DEVICE


def test_campaigns_stack(store, tuning):
    def served():
        return [each.campaign for each in store.served(CONV)]

    for label in ("a", "b"):
        store.tuning(CONV, DEVICE, label)
    assert served() == [""]
    store.campaigns.serve("b")
    store.campaigns.serve("a")
    assert served() == [each.label for each in store.campaigns.all()] == ["a", "b", ""]
    store.campaigns.withdraw("a")
    assert served() == ["b", ""]
    assert [each.campaign for each in store.tunings()] == ["b"]
    for label in ("c", ""):
        with pytest.raises(RefusedError, match="no campaign"):
            store.campaigns.withdraw(label)
