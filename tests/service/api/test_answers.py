import asyncio
import json
import threading
from contextlib import closing

from finfarm.backends.base import DeviceInfo
from finfarm.core import TARGETS
from finfarm.formats import parse_problem
from finfarm.jobs.find.lookup import Limits
from finfarm.service.api import answers
from finfarm.solvers import registry
from finfarm.tuning.records import Candidate, Measurement, Outcome, Verdict

CONV = "conv -n 2 -c 4 -H 6 -W 6 -k 4 -F 1"
TARGET = TARGETS["gfx942"]


def record(store, time_ms, campaign=""):
    problem, solver = parse_problem(CONV)[0].problem, registry()["ConvDirect"]
    params = solver.space(problem, TARGET)[0]
    candidate = Candidate(solver.name, params, solver.plan(problem, TARGET, params))
    tuning = store.tuning(problem, DeviceInfo(TARGET, "made up", "", 1, 1, 1), campaign)
    measurement = Measurement(Verdict.OK if time_ms else Verdict.WRONG_RESULT, time_ms)
    store.record(tuning, Outcome(candidate, measurement))


async def ask(kept, num_cu):
    return json.loads(await kept.find(CONV, "gfx942", num_cu, Limits()))["results"][0]


def test_a_prediction_holds_up_no_measured_answer(store, monkeypatch):
    answered, find = threading.Event(), answers.find
    monkeypatch.setattr(answers, "find", lambda *arguments: answered.wait(20) and find(*arguments))
    record(store, 2)

    async def both(kept):
        return await asyncio.gather(ask(kept, 228), measured(kept))

    async def measured(kept):
        result = await ask(kept, 304)
        answered.set()
        return result

    with closing(answers.Answers(store)) as kept:
        assert [result["source"] for result in asyncio.run(both(kept))] == ["predicted", "measured"]


def test_a_kept_answer_is_never_out_of_date(store, monkeypatch):
    computed, recall = [], answers.recall
    monkeypatch.setattr(answers, "recall", lambda *arguments: computed.append(1) or recall(*arguments))
    with closing(answers.Answers(store)) as kept:

        def best_ms(num_cu=304):
            return asyncio.run(ask(kept, num_cu))["best"]["time_ms"]

        assert best_ms() is None
        record(store, 2)
        assert (best_ms(), best_ms(), len(computed)) == (2, 2, 2)
        assert best_ms(num_cu=228) is None
        record(store, 3)
        assert best_ms() == 3
        record(store, 4, "trial")
        assert best_ms() == 3
        store.campaigns.serve("trial")
        assert best_ms() == 4
        store.campaigns.withdraw("trial")
        assert best_ms() == 3
        record(store, None)
        assert best_ms() is None
