import threading
from concurrent.futures import ThreadPoolExecutor

from finfarm.backends.base import DeviceInfo
from finfarm.core import TARGETS
from finfarm.formats import parse_problem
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


def ask(api, num_cu=304, **query):
    query |= {"problem": CONV, "arch": "gfx942", "num_cu": num_cu}
    return api.get("/v1/find", params=query).json()["results"][0]


def test_a_prediction_delays_no_measured_answer(api, monkeypatch):
    begun, answered, find = threading.Event(), threading.Event(), answers.find
    monkeypatch.setattr(answers, "find", lambda *args: begun.set() or (answered.wait(20) and find(*args)))
    record(api.store, 2)
    with ThreadPoolExecutor() as pool:
        prediction = pool.submit(ask, api, 228)
        assert begun.wait(20) and ask(api)["source"] == "measured"
        answered.set()
        assert prediction.result()["source"] == "predicted"


def test_a_cached_answer_is_never_out_of_date(any_api, monkeypatch):
    store, computed, find = any_api.store, [], answers.find_measured
    monkeypatch.setattr(answers, "find_measured", lambda *arguments: computed.append(1) or find(*arguments))

    def best_ms(num_cu=304):
        return ask(any_api, num_cu)["best"]["time_ms"]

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


def test_a_cached_answer_shows_what_is_imported_later(any_api):
    record(any_api.store, 2)
    assert ask(any_api)["imported"] is None
    for time_ms in (1.5, 3):
        line = f"{parse_problem(CONV)[0].problem.key}=Gemm:{time_ms},0,miopenConvolutionFwdAlgoGEMM"
        any_api.post("/v1/import", params={"arch": "gfx942", "num_cu": 304}, content=line)
        assert ask(any_api)["imported"]["time_ms"] == time_ms


def test_runnable_passes_over_imported_rows(api):
    line = f"{parse_problem(CONV)[0].problem.key}=Gemm:1.5,0,miopenConvolutionFwdAlgoGEMM"
    api.post("/v1/import", params={"arch": "gfx942", "num_cu": 304}, content=line)
    assert (ask(api)["source"], ask(api, runnable=True)["source"]) == ("imported", "predicted")


def test_the_least_recently_used_answer_leaves_the_cache(api, monkeypatch):
    computed, find = [], answers.find_measured
    monkeypatch.setattr(answers, "CACHE_SIZE", 2)
    monkeypatch.setattr(answers, "find_measured", lambda *args: computed.append(args[2]) or find(*args))
    record(api.store, 2)
    for megabytes in (1, 2, 1, 3, 1, 2):
        ask(api, max_workspace=megabytes << 20)
    assert [limits.max_workspace >> 20 for limits in computed] == [1, 2, 3, 2]
