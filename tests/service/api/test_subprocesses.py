import asyncio
import os
from contextlib import closing

import pytest

from finfarm.backends.child import ChildDiedError
from finfarm.db.connection import locate
from finfarm.service.api.documents import job_json
from finfarm.service.api.errors import ApiError
from finfarm.service.api.subprocesses import Pool, Subprocesses


def test_work_runs_in_another_process_which_may_refuse_or_die(tmp_path):
    async def use(subprocesses):
        first = await subprocesses.run(Pool.READ, lambda _: os.getpid())
        assert os.getpid() != first == await subprocesses.run(Pool.IMPORT, lambda _: os.getpid())
        with pytest.raises(ApiError) as caught:
            await subprocesses.run(Pool.READ, job_json, "nothing")
        assert (caught.value.status_code, caught.value.errors[0].where) == (404, "id")
        with pytest.raises(ChildDiedError):
            await subprocesses.run(Pool.READ, lambda _: os._exit(1))

    with closing(Subprocesses(locate(tmp_path / "finfarm.db"))) as subprocesses:
        asyncio.run(use(subprocesses))
