import pytest

from tests.db.helpers import CONV, DEVICE


@pytest.fixture
def tuning(store):
    return store.tuning(CONV, DEVICE)
