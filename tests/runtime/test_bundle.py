"""Bundles: what goes into one, and what loading it checks."""

import json
import random
import subprocess
import sys
from dataclasses import replace
from hashlib import sha256
from zipfile import ZipFile

import pytest

import finfarm
from finfarm.cli import main
from finfarm.core import RefusedError, Target
from finfarm.core.signature import Signature
from finfarm.db import Store
from finfarm.formats import command, parse_problem
from finfarm.jobs.exchange.bundling import gather
from finfarm.jobs.exchange.selection import Selection
from finfarm.jobs.tune.tuner import Options, Tuner
from finfarm.runtime import bundle
from finfarm.runtime.bundle import Contents, Manifest, Winner
from finfarm.solvers import applicable
from finfarm.tuning.records import Baseline, Measurement, Verdict
from tests.simulation import GLANCE, Card, Pool, conv


@pytest.fixture
def tuned(tmp_path, toys, compiler):
    """A tuner on a simulated gfx942, whose store has two problems."""
    with Store(tmp_path / "finfarm.db") as store:
        tuner = Tuner(store, Pool(compiler), Card())
        for channels in (16, 32):
            tuner.tune(conv(channels), Options(GLANCE))
        yield tuner


@pytest.fixture
def path(tuned, tmp_path):
    (tmp_path / "a.bundle").write_bytes(gather(tuned.store, Selection())[0].pack())
    return tmp_path / "a.bundle"


def export(db, out, *arguments):
    with pytest.raises(SystemExit) as end:
        main(["export", "--format", "bundle", "--db", str(db), "--out", str(out), *arguments])
    return end.value.code


def rewrite(path, change):
    with ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def test_it_runs_from_a_read_only_folder_with_no_database_or_solver(tmp_path):
    layer = "conv -n 2 -c 3 -H 4 -W 5 -k 2 -y 1 -x 1 -F 1"
    finfarm.tune(layer, budget=0.01, solvers=["ConvDirect"], db=tmp_path / "db")
    assert export(tmp_path / "db", f"{tmp_path}/shipped/") == 0
    [file] = (folder := tmp_path / "shipped").iterdir()
    folder.chmod(0o555)
    code = f"""
import sys, numpy as np, finfarm
y = finfarm.Bundle({str(file)!r}).run({layer!r}, x=np.ones((2, 3, 4, 5), "f"), w=np.ones((2, 3, 1, 1), "f"))["y"]
assert (y == 3).all()
assert not {{"sqlalchemy", "finfarm.solvers", "finfarm.kernels", "httpx"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert list(folder.iterdir()) == [file]
    with pytest.raises(RefusedError, match="has no kernel for 3-4-5"):
        finfarm.Bundle(file).prepare(layer + " -n 4")


def test_a_workload_chooses_the_problems_and_an_untuned_one_is_named(tuned, tmp_path, capsys):
    wanted = [command(conv(channels).problem) for channels in (32, 64)]
    assert export(tuned.store.url, tmp_path / "out", *wanted) == 1
    assert f"{wanted[1]}: {conv(64).problem.key} has no fresh winner" in capsys.readouterr().err
    loaded = finfarm.Bundle(tmp_path / "out")
    assert (loaded.arch, loaded.commands) == ("gfx942", wanted[:1])
    assert export(tuned.store.url, tmp_path / "none", "--arch", "sm_90") == 2
    assert not (tmp_path / "none").exists()


def test_it_holds_fresh_kernels_of_one_card_and_never_the_vendors(tuned, toys):
    tuning = tuned.store.tuning(conv(16).problem, tuned.evaluator.info)
    tuned.store.set_baseline(tuning, Baseline("a library", Measurement(Verdict.OK, 0.01)))
    toys["Atomic"].version = 2
    winners = gather(tuned.store, Selection())[0].manifest.winners
    assert [(each.solver, each.vendor_is_faster) for each in winners] == [
        ("Scratch", True),
        ("Scratch", False),
    ]

    replace(tuned, evaluator=Card("sm_90", 132)).tune(conv(), Options(GLANCE))
    with pytest.raises(RefusedError, match=r"one of: gfx942/304 .* sm_90/132"):
        gather(tuned.store, Selection())
    assert gather(tuned.store, Selection("sm_90"))[0].manifest.arch == "sm_90"


def test_the_service_gives_the_same_bytes(tuned, path, tmp_path):
    from tests.service.application import Api

    with Api(tuned.store) as api:

        def get(**query):
            return api.get("/v1/export", params={"format": "bundle", **query})

        assert get().content == path.read_bytes()
        (tmp_path / "one").write_bytes(get(problem=conv(16).problem.key).content)
        assert finfarm.Bundle(tmp_path / "one").commands == [command(conv(16).problem)]
        for query in (
            {"arch": "sm_90"},
            {"problem": [conv(c).problem.key for c in (16, 64)]},
            {"problem": "?"},
        ):
            assert get(**query).status_code == 422
        with finfarm.Client() as client:
            client._http = api
            client.bundle(tmp_path / "downloaded", arch="gfx942")
        assert (tmp_path / "downloaded").read_bytes() == path.read_bytes()


def test_another_arch_is_refused_by_name(path):
    with pytest.raises(RefusedError, match="is for gfx942, and this device is cpu"):
        finfarm.Bundle(path).prepare(command(conv().problem), device="cpu")


def test_a_cooperative_kernel_is_refused_on_a_smaller_card(path):
    contents, smaller = Contents.read(path), Card(num_cu=228).info
    winner = contents.manifest.winners[0]
    contents.admit(smaller, winner)
    plan = replace(winner.plan, steps=(replace(winner.plan.steps[0], cooperative=True),))
    with pytest.raises(RefusedError, match=r"all 304 compute units .* has 228"):
        contents.admit(smaller, replace(winner, plan=plan))


def test_hashes_versions_and_sizes_are_checked(path, monkeypatch):
    def newer(members):
        members["manifest.json"] = json.dumps({"version": 3}).encode()
        members["manifest.sha256"] = sha256(members["manifest.json"]).hexdigest()

    whole = path.read_bytes()
    for change, message in [
        (lambda m: m.update({max(m): b"other code"}), "objects/.* does not match its hash"),
        (
            lambda m: m.update({"manifest.json": m["manifest.json"].replace(b"304", b"305")}),
            "manifest.json is dam",
        ),
        (lambda m: m.pop(max(m)), "is damaged, or is not a finfarm bundle"),
        (newer, "has version 3, and this finfarm reads up to 2"),
    ]:
        rewrite(path, change)
        with pytest.raises(RefusedError, match=message):
            finfarm.Bundle(path)
        path.write_bytes(whole)
    with pytest.raises(RefusedError, match="No such file"):
        finfarm.Bundle(path.with_name("absent"))
    monkeypatch.setattr(bundle, "MAX_BYTES", 100)
    with pytest.raises(RefusedError, match="at most"):
        finfarm.Bundle(path)


def test_any_damage_is_refused_or_changes_nothing(path):
    whole, contents, draw = path.read_bytes(), Contents.read(path), random.Random(0)
    for _ in range(500):
        at = draw.randrange(len(whole))
        path.write_bytes(whole[:at] + draw.choice([b"", draw.randbytes(1) + whole[at + 1 :]]))
        try:
            found = Contents.read(path)
        except RefusedError:
            continue
        assert found == contents


@pytest.mark.parametrize(
    "text",
    ["convfp16 -n 32 -c 64 -H 14 -W 14 -k 64 -p 1 -q 1", "bnormfp16 -n 32 -c 64 -m 1 --forw 1 -s 1 -r 1"],
)
def test_every_solvers_plan_comes_back_as_it_went(tmp_path, text):
    target = Target.parse("sm_90")
    winners = tuple(
        Winner(Signature.of(p), solver.name, params, 1.0, False, solver.plan(p, target, params), ())
        for p in (request.problem for request in parse_problem(text))
        for solver in applicable(p, target)
        for params in solver.space(p, target)[:1]
    )
    (tmp_path / "bundle").write_bytes(
        Contents(Manifest(bundle.VERSION, "sm_90", 132, "", winners), {}).pack()
    )
    assert repr(Contents.read(tmp_path / "bundle").manifest.winners) == repr(winners)
