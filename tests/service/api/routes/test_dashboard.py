import gzip
import json
import re
import shutil
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest

from benchmarks.farm import Farm
from finfarm.backends.base import DeviceInfo
from finfarm.core import TARGETS
from finfarm.db import Store
from finfarm.db.farm import TaskResult, Tasks
from finfarm.formats import parse_problem
from finfarm.jobs.find.lookup import measured
from finfarm.service.api.routes.dashboard import FILES
from finfarm.solvers import registry
from finfarm.tuning.records import Baseline, Candidate, Measurement, Outcome, Verdict
from tests.service.application import Api

WRITE, READ = "w" * 20, "r" * 20
CONV = "conv -n 8 -c 16 -H 14 -W 14 -k 16 -F 1"
WORDS = "3×3 convolution, 16 → 16, 14×14, batch 8, fp32, forward"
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


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A browser, a real server that wants tokens, and an `Api` on the same database. Tests share its jobs."""
    chromium = shutil.which("chromium") or pytest.skip("there is no chromium on PATH")
    browsers = pytest.importorskip("playwright.sync_api")
    with (
        Farm(tmp_path_factory.mktemp("site"), token=WRITE, read_token=READ) as farm,
        Store(farm.database) as store,
        Api(store) as api,
        browsers.sync_playwright() as driver,
    ):
        farm.serve("--no-worker")
        api.add_worker("gfx942", 304)
        yield SimpleNamespace(
            api=api,
            farm=farm,
            browser=driver.chromium.launch(executable_path=chromium, args=FLAGS),
            tuned=tune(store),
        )


@pytest.fixture
def page(site):
    """A new tab on the list of jobs, with the token that may write."""
    tab, faults, requests = site.browser.new_page(), [], []
    tab.on("pageerror", lambda error: faults.append(error.message))
    tab.on("console", lambda message: message.type == "error" and faults.append(message.text))
    tab.on("request", lambda request: requests.append(request.url))
    tab.goto(site.farm.url)
    shows(tab, "This server needs a token")
    use_token(tab, WRITE)
    shows(tab, "Start a job")
    yield tab
    tab.close()
    assert [
        fault for fault in faults if "Failed to load resource" not in fault
    ] == []  # the tests cause those
    assert all(url.removeprefix("blob:").startswith(site.farm.url) for url in requests)


def visit(page, name, **query):
    page.evaluate("address => { location.hash = address }", f"{name}?{urlencode(query)}")


def press(page, button):
    page.get_by_role("button", name=button, exact=True).click()


def follow(page, link):
    page.get_by_role("link", name=link).first.click()


def jobs_named(api, name):
    return api.get("/v1/jobs", params={"q": name}).json()["jobs"]


def shows(page, text, within="main"):
    page.locator(within).filter(has_text=text).first.wait_for()


def use_token(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Use it").click()


def record(store, command, verdicts):
    """`verdicts` has, for each solver, the measurements of its first configurations."""
    [request], target = parse_problem(command), TARGETS["gfx942"]
    tuning = store.tuning(request.problem, DeviceInfo(target, "made-up", "none", 2**37, 2**28, 2e9))
    for name, measurements in verdicts.items():
        solver = registry()[name]
        for params, measurement in zip(solver.space(request.problem, target), measurements, strict=False):
            plan = solver.plan(request.problem, target, params)
            store.record(tuning, Outcome(Candidate(name, params, plan), measurement))
    return request, tuning


def ok(time_ms):
    return Measurement(Verdict.OK, time_ms, 0.1)


def tune(store):
    """Made-up verdicts: a winner at 2 ms and a runner-up at 5, with a floor of 1 ms and a vendor's 3 ms."""
    failure = Measurement(Verdict.COMPILE_ERROR, evidence=MARKUP)
    request, tuning = record(
        store, CONV, {"ConvRegisterTiled": [ok(4), failure, ok(2)], "ConvDirect": [ok(5)]}
    )
    store.set_floor(tuning, 1, {})
    store.set_baseline(tuning, Baseline("MIOpen", ok(3)))
    [tuning] = store.tunings()
    return measured(request, tuning, store.rows(tuning)).model_dump(mode="json")


@pytest.mark.slow
def test_from_the_form_to_the_winner(site, page):
    page.get_by_label("Driver commands").fill(f"{CONV}\n{CONV}\nMIOpenDriver pool -n 1")
    press(page, "Start")
    shows(page, re.compile("0 of 1 done.*Skipped.*pool"))
    assert page.title() == f"{WORDS} · finfarm"

    row, tasks = site.api.queued()[-1], Tasks(site.api.store.engine)
    task = tasks.claim(row.id, row.round, row.queue)
    follow(page, "Farm")
    follow(page, WORDS)
    shows(page, "running", "h1")
    page.go_back(), page.go_back()
    tasks.finish(task, TaskResult(site.tuned))
    shows(page, "succeeded", "h1")
    figures = page.locator(".figures b")
    assert figures.all_inner_texts() == ["1", "2", "4 ms", "50%", "1.5×"]

    page.locator("svg circle").click()
    shows(page, "Failed or pruned")
    assert page.locator("section h2").first.inner_text() == "The winner on made-up (gfx942, 304 CUs)"
    assert figures.all_inner_texts() == ["ConvRegisterTiled", "2 ms", "2.5×", "1.5×", "50%"]
    shows(page, "The floor, 1 ms, is the time to move")
    shows(page, re.compile(r"declined on gfx942.*ConvHopperData\w+"), "section")
    ranking = page.locator("section", has_text="spread").locator("td:first-child")
    assert ranking.all_inner_texts() == ["The floor", "ConvRegisterTiled", "MIOpen", "ConvDirect"]
    assert page.locator("svg circle").count() == 3
    assert (page.locator("pre").inner_text(), page.locator("img").count()) == (MARKUP, 0)


@pytest.mark.slow
def test_searching_the_find_db(site, page):
    follow(page, "Find-db")
    page.get_by_label("Words").fill("14x14")
    page.get_by_label("Solver").select_option("ConvDirect")
    press(page, "Search")
    shows(page, re.compile(f"{WORDS}.*CUs\\)2. ConvDirect5 ms$"), "tbody")

    for n in range(100):
        record(site.api.store, f"conv -n {100 + n} -c 2 -H 14 -W 14 -k 2 -F 1", {"ConvDirect": [ok(1)]})
    press(page, "Search")
    follow(page, "Next")
    shows(page, "batch 199")
    follow(page, "Previous")
    shows(page, WORDS)

    page.get_by_label("Words").fill(CONV.replace("-F 1", "-F 2"))
    page.get_by_label("Arch").select_option("gfx90a")
    press(page, "Search")
    follow(page, "See what is predicted")
    shows(page, re.compile("backward data.*Predicted for gfx90a"))


@pytest.mark.slow
def test_a_fin_compile_job_shows_what_it_built(site, page, fin_job):
    page.get_by_label("Driver commands").fill(json.dumps([fin_job | {"solvers": ["BatchNormBlock"]}]))
    press(page, "Start")
    shows(page, "Fin job for gfx908")
    site.api.run_tasks()
    shows(page, re.compile("1 object for gfx908.*RegistersSpills.*BatchNormBlock"))
    assert int(page.locator("td[data-label=Registers]").inner_text()) > 0
    assert "predicted" not in page.locator("main").inner_text()
    with page.expect_download() as download:
        press(page, "Download Fin's output")
    assert "BatchNormBlock" in download.value.path().read_text()


@pytest.mark.slow
def test_a_live_page_outlasts_failed_polls_and_leaves_the_focus_alone(site, page):
    visit(page, "job", id=site.api.submit("conv -n 3").json()["id"])
    page.get_by_role("button", name="Cancel").focus()
    page.route("**/v1/**", lambda route: route.abort())
    shows(page, "the server did not answer", "[role=status]")
    row, tasks = site.api.queued()[-1], Tasks(site.api.store.engine)
    tasks.finish(tasks.claim(row.id, row.round, row.queue), TaskResult(error="it failed"))
    page.unroute("**/v1/**")
    shows(page, "1 of 3 done")
    page.keyboard.press("Enter")
    shows(page, "cancelled", "h1")
    assert page.locator("[role=status]").inner_text() == ""


@pytest.mark.slow
def test_the_form_loses_and_ignores_nothing(site, page):
    text = page.get_by_label("Driver commands")
    text.fill("\nconv -n many")
    press(page, "Start")
    shows(page, re.compile("^Line 2: .*conv -n many$"), "[role=alert]")
    follow(page, "Farm")
    page.go_back(), page.reload()
    assert text.input_value() == "\nconv -n many"

    page.get_by_label("Compile only").check()
    page.get_by_label("Arch", exact=True).fill("gfx1100")
    drag = page.evaluate_handle(
        """bytes => {
            const drag = new DataTransfer();
            drag.items.add(new File([new Uint8Array(bytes)], 'app.log.gz'));
            return drag;
        }""",
        list(gzip.compress(f"{CONV}\r\n".encode())),
    )
    page.dispatch_event("main", "drop", {"dataTransfer": drag})
    shows(page, "both text and a file", "[role=alert]")
    press(page, "Clear the text")

    page.route(
        "**/v1/jobs?*name=*", lambda route: (route.fetch(), route.abort()), times=1
    )  # the reply is lost
    press(page, "Start")
    shows(page, "did not answer", "[role=alert]")
    press(page, "Start")
    shows(page, "Compile for gfx1100 · 0 of 1 done")
    (job,) = jobs_named(site.api, "app.log.gz")
    site.api.delete(f"/v1/jobs/{job['id']}")


@pytest.mark.slow
def test_the_jobs_are_described_filtered_and_paged(site, page):
    ids = [
        site.api.submit(f"conv -n {n} -F 4", arch="gfx1201", wait_for_worker=True).json()["id"]
        for n in range(1, 52)
    ]
    site.api.delete(f"/v1/jobs/{ids[0]}")
    page.get_by_label("Name, problem").fill("gfx1201")
    press(page, "Filter")
    shows(page, re.compile("batch 51, fp32, backward weights.*no worker is serving"), "tr")
    follow(page, "Older")
    shows(page, re.compile("batch 1, fp32.*cancelled by a user"), "tr")
    follow(page, "Newer")
    shows(page, "batch 51,")
    page.get_by_label("State").select_option("cancelled")
    press(page, "Filter")
    shows(page, "cancelled by a user", "tr")
    assert page.locator("tbody tr").count() == 1


@pytest.mark.slow
def test_a_wrong_token_and_a_read_token_are_shown_as_such(site, page):
    follow(page, "Token")
    use_token(page, "not the token")
    shows(page, "That token is wrong", "[role=alert]")
    use_token(page, READ)
    shows(page, "This token may only read")
    assert page.get_by_role("button", name="Start").is_disabled()
    visit(page, "job", id=site.api.submit("conv -n 5 -F 1", arch="gfx942").json()["id"])
    assert page.get_by_role("button", name="Cancel").is_disabled()


@pytest.mark.slow
def test_every_page_has_its_own_title_and_fits_a_narrow_screen(site, page):
    site.api.add_worker("gfx942", 304, reason="a long reason, " * 9)
    job = site.api.submit(CONV, name="a_long_name_" * 6, priority=1).json()["id"]
    row, tasks = site.api.queued()[-1], Tasks(site.api.store.engine)
    tasks.finish(tasks.claim(row.id, row.round, row.queue), TaskResult(site.tuned))
    pages = {
        "Farm": ("farm", {}),
        "Jobs": ("jobs", {}),
        "a_long_name_" * 6: ("job", {"id": job}),
        "Find-db: tiled": ("find", {"q": "tiled"}),
        WORDS: ("problem", {"problem": CONV}),
    }
    faults = """() => [...document.querySelectorAll('html, section, .prose')]
        .filter(each => each.scrollWidth > each.clientWidth + 1 || each.clientWidth < 150)
        .map(each => each.textContent)"""
    for title, (name, query) in pages.items():
        visit(page, name, **query)
        shows(page, title, "h1")
        page.locator("tbody").first.wait_for()
        assert page.title() == f"{title} · finfarm"
        for width in (1280, 700, 390):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(faults) == [], (name, width)
