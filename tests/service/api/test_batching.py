import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from finfarm.service.api.batching import BatchedQuery


def test_callers_share_the_next_query_and_never_one_that_has_begun():
    begun, go_on = threading.Event(), threading.Event()

    def query(keys):
        begun.set()
        assert go_on.wait(20)
        return 1 / 0 if "bad" in keys else keys

    async def ask(batched):
        first = asyncio.create_task(batched(["a"]))
        await asyncio.to_thread(begun.wait, 20)
        cancelled, *others = (asyncio.create_task(batched([key])) for key in "abc")
        await asyncio.sleep(0)
        cancelled.cancel()
        go_on.set()
        assert await asyncio.gather(first, *others) == [{"a"}, {*"abc"}, {*"abc"}]
        failures = await asyncio.gather(batched(["bad"]), batched(["d"]), return_exceptions=True)
        assert list(map(type, failures)) == [ZeroDivisionError] * 2
        assert await batched(["d"]) == {"d"}

    with ThreadPoolExecutor() as threads:
        asyncio.run(ask(BatchedQuery(query, threads)))
