import pytest

from finfarm.db.farm import Jobs, Tasks


@pytest.fixture
def jobs(store):
    return Jobs(store.engine)


@pytest.fixture
def tasks(store):
    return Tasks(store.engine)
