"""`finfarm exec`, and two ranks of DDP. Both start processes that import PyTorch, so there are few tests."""

import os
import subprocess
import sys

import pytest

from finfarm.cli import main
from finfarm.db import Store
from finfarm.formats import parse_problem, read_inputs
from tests.torch.support import DEVICE

pytestmark = pytest.mark.slow

APP = f"""
import os, subprocess, sys
if sys.argv[1:] != ["child"]:
    sys.exit(subprocess.run([sys.executable, __file__, "child"], cwd="/").returncode + os.hidden_ran)
import torch
torch.backends.cudnn.allow_tf32 = False
x, w = torch.ones(2, 4, 6, 6, device="{DEVICE}"), torch.ones(8, 4, 3, 3, device="{DEVICE}", requires_grad=True)
for _ in range(2):
    torch.nn.functional.conv2d(x, w, padding=1).sum().backward()
print(int(w.grad[0, 0, 1, 1]))
"""

RANK = """
import sys, torch, torch.distributed as distributed
import finfarm.torch
from finfarm.torch.backend import backend

rank, folder, device = int(sys.argv[1]), sys.argv[2], sys.argv[3]
distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
torch.backends.cudnn.allow_tf32 = False

class Layer(torch.nn.Conv2d):  # under DDP, Dynamo passes over a model that is all PyTorch's own classes
    def forward(self, x):
        return torch.conv2d(x, self.weight)

layer = Layer(2, 2, 1, bias=False).to(device)
options = {"db": f"{folder}/finfarm.db", "budget": 0.001, "baseline": False, "strict": True}
model = torch.compile(torch.nn.parallel.DistributedDataParallel(layer), backend=backend, options=options)
model(torch.full((1, 2, 2, 2), 1.0 + rank, device=device)).sum().backward()
print(layer.weight.grad.flatten().tolist(), finfarm.torch.report().share)
distributed.destroy_process_group()
"""


def finfarm_exec(folder, *arguments, **environment):
    path = os.pathsep.join([str(folder / "site"), *sys.path])
    return subprocess.run(
        [sys.executable, "-m", "finfarm", "exec", *arguments],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
    )


def test_a_childs_misses_are_recorded_and_its_winners_run(tmp_path, stored):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import os; os.hidden_ran = 7")
    forward, weights = (f"conv -n 2 -c 4 -H 6 -W 6 -k 8 -y 3 -x 3 -p 1 -q 1 -F {way}" for way in (1, 4))
    stored([forward])

    done = finfarm_exec(tmp_path, "--db", "finfarm.db", "--report", "--", sys.executable, "app.py")

    assert (done.returncode, done.stdout) == (7, "144\n"), done.stderr
    assert "ran 2 of 4 calls" in done.stderr
    assert done.stderr.endswith(" --db finfarm.db finfarm-missed.txt\n")
    assert (
        read_inputs([str(tmp_path / "finfarm-missed.txt")]).requests[0].problem
        == parse_problem(weights)[0].problem
    )


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["sh", "-c", "kill -9 $$"], 137, ""),
        (["--", "no-such-program"], 2, "cannot run no-such-program"),
        (["--bundle", "absent", "true"], 2, "cannot read the bundle absent"),
        (["--missed", "absent/file", "true"], 2, "name another file with --missed"),
    ],
)
def test_statuses_and_refusals(tmp_path, monkeypatch, capsys, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as end:
        main(["exec", *arguments])
    assert end.value.code == status
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.full
def test_two_ranks_train_together_and_tune_a_problem_once(tmp_path):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, str(rank), str(tmp_path), DEVICE],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        assert [rank.communicate(timeout=600)[0] for rank in ranks] == 2 * ["[6.0, 6.0, 6.0, 6.0] 1.0\n"]
    finally:
        for rank in ranks:
            rank.kill()
    with Store(tmp_path / "finfarm.db") as store:
        assert len(store.tunings()) == 2
        for tuning in store.tunings():
            assert tuning.budgets and set(tuning.budgets.values()) == {0.001}
