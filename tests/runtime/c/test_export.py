"""Exported C, built with the system's compiler and run against a stand-in for the driver."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import finfarm
from finfarm.backends import open_device
from finfarm.core import DType, RefusedError, Role, Target, Tensor
from finfarm.core.plan import WORKSPACE, Buffer, Build, Clear, Launch, Plan, Scalar, Setting, TensorMap
from finfarm.core.signature import Signature
from finfarm.db import Store
from finfarm.formats import parse_problem
from finfarm.jobs.exchange import bundling
from finfarm.jobs.exchange.selection import Selection
from finfarm.runtime.bundle import VERSION, Contents, Manifest, Winner
from finfarm.solvers import registry

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")

STRICT = ["-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
TENSORS = (Tensor("x", DType.FP32, (4,), Role.IN), Tensor("y", DType.FP32, (4,), Role.OUT))
PROBE = Signature("probe", {}, "probe-4", "probe --n 4", TENSORS, {"gain": 1.0}, 0, 32)
ARGS = (
    Buffer("y", 8),
    Buffer(None),
    Scalar("int", -3),
    Scalar("i64", -(2**40)),
    Scalar("float", 0.5),
    Setting("gain"),
)
STEPS = (
    Clear(Buffer(WORKSPACE, 16), 4),
    Launch(Build("a"), "probe", (3, 2, 1), 64, ARGS, shared_bytes=99, block=(16, 4, 1)),
    Launch(Build("b"), "team", (5, 1, 1), 128, (Buffer("x"),), cooperative=True),
)
CALL = "kernels_probe_4((void *)1024, (void *)2048, 2.5f, (void *)4096, (void *)7)"
PROBED = "probe 3,2,1 16,4,1 shared 99 stream 7: 2056 0 -3 -1099511627776 0.5 2.5"
FILL, TEAM = "fill 4112 0 4 stream 7", "team 5,1,1 128,1,1 shared 0 stream 7: 1024"


@pytest.fixture(scope="module")
def drivers(tmp_path_factory):
    library = tmp_path_factory.mktemp("drivers") / "drivers.o"
    subprocess.run(["cc", "-c", Path(__file__).with_name("drivers.c"), "-o", library], check=True)
    return library


def probe(arch, steps=STEPS, problem=PROBE):
    plan = Plan(steps, workspace=64)
    winner = Winner(problem, "Probe", {}, 1.0, False, plan, ("a", "b")[: len(plan.builds)])
    binaries = {digest: b"\x7fELF" + digest.encode() for digest in winner.objects}
    return Contents(Manifest(VERSION, arch, 100, "", (winner,)), binaries)


def build(contents, calls, folder, drivers):
    """A function that runs a program of these calls, and gives its output with each status."""
    _, source = bundling.save_as_c(contents, f"{folder}/")
    body = "".join(f'printf("%d\\n", {call});' for call in calls)
    (folder / "main.c").write_text(f'#include <stdio.h>\n#include "kernels.h"\nint main(void) {{ {body} }}\n')
    subprocess.run(["cc", *STRICT, "main.c", source, drivers, "-o", "main"], cwd=folder, check=True)
    return lambda **env: subprocess.check_output(
        folder / "main", env=os.environ | env, text=True
    ).splitlines()


@pytest.mark.parametrize(
    ("arch", "loads", "cooperative"),
    [
        ("sm_90", ["load ELFa", "set 8=1000", "load ELFb", "set 8=1000"], "attribute 2=1"),
        ("gfx942", ["load ELFa", "load ELFb"], "cooperative"),
    ],
)
def test_a_plan_is_loaded_once_and_launched_as_planned(arch, loads, cooperative, tmp_path, drivers):
    calls = [CALL, CALL, CALL.replace("2048", "2052"), CALL.replace("4096", "0")]
    run, once = build(probe(arch), calls, tmp_path, drivers), [FILL, PROBED, cooperative, TEAM, "0"]
    assert run() == [*loads, *once, *once, "-2", "-2"]
    assert run(OTHER_ARCH="1") == ["-1", "-1", "-2", "-2"]
    assert run(UNITS="99") == ["-3", "-3", "-2", "-2"]
    assert ("-4" in run(CAPTURING="1")) == (arch == "gfx942")


def test_tensor_maps_and_clusters(tmp_path, drivers):
    tiled = TensorMap(Buffer("x", 16), 2, (64, 7, 1), (128, 896), (64, 32, 1), (1, 1, 1), 128)
    im2col = TensorMap(
        Buffer("x"), 2, (8, 5, 5, 1), (16, 80, 400), (64, 48), (1,) * 4, 128, ((-1, -2), (-3, -4))
    )
    steps = (Launch(Build("a"), "maps", (32, 1, 1), 64, (tiled, im2col), cluster=16, early=True),)
    assert build(probe("sm_90", steps), [CALL], tmp_path, drivers)() == [
        *("load ELFa", "set 14=1", "set 8=1000", "tiled 1 3 7 896 32 3", "im2col 4 -1 -4 64 48"),
        *("attribute 4=16", "attribute 6=1", "maps 32,1,1 64,1,1 shared 0 stream 7: 1040", "0"),
    ]


def test_a_user_s_text_stays_text(tmp_path, drivers):
    text = '*/ "); \\\n#error ??/\né'
    tensors = (replace(TENSORS[0], name="x"), replace(TENSORS[1], name=text))
    problem = replace(PROBE, command=text, tensors=tensors, scalars={text: 1.0})
    steps = (Launch(Build("a"), text, (1, 1, 1), 64, (Buffer(text),)),)
    printed = "\n".join(build(probe("gfx942", steps, problem), [CALL], tmp_path, drivers)())
    assert f"{text} 1,1,1 64,1,1 shared 0 stream 7: 2048" in printed
    with pytest.raises(RefusedError, match="must start with a letter"):
        bundling.save_as_c(probe("gfx942"), f'{tmp_path}/a"b.c')
    with pytest.raises(RefusedError, match="for the CPU"):
        bundling.save_as_c(probe("cpu"), f"{tmp_path}/")


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_predicted_kernels_are_built_without_a_card_and_marked(arch, tmp_path, drivers):
    [request] = parse_problem("bnorm -n 2 -c 8 -H 4 -W 4 -m 1 --forw 2 -r 1")
    with Store(tmp_path / "db") as store:
        contents, errors = bundling.gather_or_predict(store, Selection(arch), [request])
    call = f"kernels_{request.problem.key}({'(void *)1024, ' * 6}1e-5f, 0.1f, NULL, NULL)"
    *_, launch, status = build(contents, [call], tmp_path, drivers)()
    assert (errors, launch.split()[0], status) == (
        [],
        contents.manifest.winners[0].plan.launches[0].kernel,
        "0",
    )
    assert "UNVERIFIED" in (tmp_path / "kernels.h").read_text()
    bundle = finfarm.Bundle(bundling.save(contents, f"{tmp_path}/"))
    assert (bundle.arch, bundle.unverified) == (arch, bundle.commands)


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_a_dynamic_function_launches_as_its_solver_plans(arch, tmp_path, drivers):
    [request] = parse_problem("bnorm -n 2 -c 8 -H 4 -W 4 -m 1 --forw 2 -r 1")
    with Store(tmp_path / "db") as store:
        contents, _ = bundling.gather_or_predict(store, Selection(arch), [request], dynamic=True)
    [winner], name = contents.manifest.dynamic, f"kernels_{request.problem.key}_dynamic"
    sizes = [(1, 1, 1), (3, 5, 7), (255, 1024, 1024)]
    refused = [(0, 4, 4), (2, -4, -4), (256, 1024, 1024), (2**32, 2**32, 1)]
    calls = [
        f"{name}({'(void *)1024, ' * 6}1e-5f, 0.1f, {n}, {h}, {w}, NULL, NULL)" for n, h, w in sizes + refused
    ]
    calls.append(f"{name}_workspace_bytes(2, 0, 4, NULL)")
    expected = []
    for n, *image in sizes:
        problem = replace(request.problem, n=n, image=tuple(image))
        [launch] = registry()[winner.solver].plan(problem, Target.parse(arch), winner.params).steps
        values = " ".join(str(each.value) for each in launch.args[16:])
        expected += [
            f"{launch.kernel} {launch.grid[0]},1,1 {launch.threads},1,1 shared 0 stream 0: 1024 {values}",
            "0",
        ]
    printed = build(contents, calls, tmp_path, drivers)(SIZES=str(len(launch.args) - 16))
    assert [line for line in printed if not line.startswith(("load", "set", "attribute"))] == expected + [
        "-6"
    ] * 5
    assert "shape (batch, 8, height, width)" in (tmp_path / "kernels.h").read_text()


def run_example(arch, folder, *options):
    root = Path(__file__).parents[3]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "FINFARM_DB": str(folder / "db")}
    options = [f"-DARCH={arch}", f"-DFINFARM={sys.executable};-m;finfarm", *options]
    subprocess.run(["cmake", "-S", root / "examples/cmake", "-B", folder, *options], check=True)
    subprocess.run(["cmake", "--build", folder], env=environment, check=True)
    return subprocess.run(folder / "layers", capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_the_example_builds_and_launches(arch, tmp_path, drivers):
    printed = run_example(arch, tmp_path, f"-DDRIVER={drivers}").stdout
    assert all(
        text in printed
        for text in ("\nfinfarm_conv_", "\nfinfarm_batchnorm_", "width 37", "host time a call")
    )


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("FINFARM_TEST_DEVICE", "cpu") == "cpu", reason="it needs a GPU")
def test_the_example_is_right_on_a_gpu(tmp_path):
    done = run_example(open_device().info.target.arch, tmp_path)
    print(done.stdout)
    assert (done.returncode, done.stderr) == (0, "")
