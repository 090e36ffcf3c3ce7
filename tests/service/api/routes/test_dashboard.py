import re
import shutil

import pytest

from benchmarks.farm import Farm, until
from finfarm.backends.base import DeviceInfo
from finfarm.core import TARGETS
from finfarm.db.farm import TaskResult, Tasks
from finfarm.formats import parse_problem
from finfarm.jobs.find.lookup import measured
from finfarm.service.api.routes.dashboard import FILES
from finfarm.solvers import registry
from finfarm.tuning.records import Baseline, Candidate, Measurement, Outcome, Verdict

WRITE, READ = "w" * 20, "r" * 20
CONV = "conv -n 8 -c 16 -H 14 -W 14 -k 16 -F 1"
MARKUP = "<img src=x onerror=alert(1)>"
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]


def test_the_files_are_open_and_nothing_beside_them_is(make_api):
    api = make_api(token=WRITE)
    for path in FILES:
        assert "default-src 'none'" in api.get(path).headers["content-security-policy"]
    assert api.get("/dashboard/main.js").headers["content-type"].startswith("text/javascript")
    assert api.get("/dashboard/other.js").status_code == 401


@pytest.fixture
def page(api, tmp_path):
    """A tab on a real server that wants tokens. It shares its database with `api`."""
    chromium = shutil.which("chromium") or pytest.skip("there is no chromium on PATH")
    browsers = pytest.importorskip("playwright.sync_api")
    with Farm(tmp_path, token=WRITE, read_token=READ) as farm, browsers.sync_playwright() as driver:
        farm.serve("--no-worker")
        tab = driver.chromium.launch(executable_path=chromium, args=FLAGS).new_page()
        faults, requests = [], []
        tab.on("pageerror", lambda error: faults.append(error.message))
        tab.on("console", lambda message: message.type == "error" and faults.append(message.text))
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(farm.url)
        yield tab
        assert [fault for fault in faults if "status of 4" not in fault] == []  # refusals are asked for
        assert all(url.removeprefix("blob:").startswith(farm.url) for url in requests)


def shows(page, text, within="main"):
    page.locator(within).filter(has_text=text).first.wait_for()


def use_token(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Use it").click()


def tune(store):
    """Made-up verdicts: 4 ms, a failure, then 2 ms, against a floor of 1 ms and a vendor's 3 ms."""
    [request], target = parse_problem(CONV), TARGETS["gfx942"]
    tuning = store.tuning(request.problem, DeviceInfo(target, "made-up", "none", 2**37, 2**28, 2e9))
    solver = registry()["ConvRegisterTiled"]
    failure = Measurement(Verdict.COMPILE_ERROR, evidence=MARKUP)
    verdicts = [Measurement(Verdict.OK, 4, 0.1), failure, Measurement(Verdict.OK, 2, 0.1)]
    for params, verdict in zip(solver.space(request.problem, target)[:3], verdicts, strict=True):
        plan = solver.plan(request.problem, target, params)
        store.record(tuning, Outcome(Candidate(solver.name, params, plan), verdict))
    store.set_floor(tuning, 1, {})
    store.set_baseline(tuning, Baseline("MIOpen", Measurement(Verdict.OK, 3, 0.1)))
    [tuning] = store.tunings()
    return measured(request, tuning, store.rows(tuning)).model_dump(mode="json")


@pytest.mark.slow
def test_a_users_way_through_every_page(api, page):
    api.add_worker("gfx942", 304)
    use_token(page, "not the token")
    use_token(page, READ)
    page.get_by_label("Driver commands").fill(CONV)
    page.get_by_role("button", name="Start").click()
    shows(page, "this token may only read", "[role=alert]")

    page.get_by_role("link", name="Token").click()
    use_token(page, WRITE)
    page.get_by_label("Driver commands").fill(f"{CONV}\n{CONV}\nconv -n many")
    page.get_by_role("button", name="Start").click()
    shows(page, "0 of 1 done")
    shows(page, "not 'many'", "pre")

    page.get_by_role("link", name="Farm").click()
    shows(page, re.compile(r"^\S*gfx942\S*304110$"), "tr")  # one worker, one task queued, none running
    page.go_back()
    shows(page, "0 of 1 done")

    row, tasks = until(api.queued)[0], Tasks(api.store.engine)
    task = tasks.claim(row.id, row.round, row.queue)
    page.get_by_role("link", name="MIOpenDriver conv -n 8").click()
    shows(page, "running", "h1")
    page.go_back()
    tasks.finish(task, TaskResult(tune(api.store)))
    shows(page, "succeeded", "h1")
    figures = page.locator(".figures b")
    assert figures.all_inner_texts() == ["1", "2", "4 ms", "50%", "1.5×"]

    page.locator("svg circle").click()
    shows(page, "Failed or pruned")
    assert figures.all_inner_texts() == ["3", "2 ms", "50%", "1.5×"]
    ranking = page.locator("section", has_text="Spread").locator("td:first-child")
    assert ranking.all_inner_texts() == ["The floor", "ConvRegisterTiled", "MIOpen"]
    assert page.locator("svg circle").count() == 2
    assert page.locator("pre").inner_text() == MARKUP
    assert page.locator("img").count() == 0

    page.get_by_role("link", name="Find-db").click()
    shows(page, re.compile("Each solver's best.*RegisterTiled2 ms"))
    page.get_by_label("Arch").fill(MARKUP)
    page.get_by_role("button", name="Search").click()
    shows(page, MARKUP, "[role=alert]")
    page.get_by_label("Arch").fill("gfx942")
    page.get_by_label("A key").fill(CONV.replace("-n 8", "-n 9"))
    page.get_by_role("button", name="Search").click()
    page.get_by_role("link", name="See what is predicted").click()
    shows(page, "Not measured: predicted")

    page.get_by_role("link", name="Jobs").click()
    shows(page, "1 of 1 done, 1 refused", "td")
    files = page.evaluate_handle(
        "text => { const drag = new DataTransfer(); drag.items.add(new File([text], 'app.log')); return drag }",
        f"\ufeff{CONV}\r\n{CONV.replace('-F 1', '-F 2')}\r\n",
    )
    page.dispatch_event("main", "drop", {"dataTransfer": files})
    page.get_by_role("button", name="Cancel").click()
    shows(page, "app.log cancelled", "h1")
    shows(page, "0 of 2 done, 2 cancelled")

    page.get_by_role("link", name="Jobs").click()
    page.get_by_label("Driver commands").fill('[{"steps": ["get_solvers"]}]')
    page.get_by_role("button", name="Start").click()
    shows(page, "0 of 1 done")
    api.run_tasks()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert "ConvRegisterTiled" in download.value.path().read_text()
