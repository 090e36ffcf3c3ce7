"""Prepared kernels on NumPy's, PyTorch's and CuPy's arrays."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import finfarm
from finfarm.backends import open_device
from finfarm.backends.base import block_shape
from finfarm.core.registry import reference
from finfarm.formats import parse_problem
from finfarm.runtime import native
from finfarm.runtime.program import Program
from tests.launching import drive_as_hip

GPU = os.environ.get("FINFARM_TEST_DEVICE", "cpu") != "cpu"
DEVICE = "cuda" if GPU else "cpu"
on_gpu = pytest.mark.skipif(not GPU, reason="FINFARM_TEST_DEVICE names no GPU")

CONV = "conv -n 2 -c 3 -H 4 -W 5 -k 2 -y 1 -x 1 -F 1"
NORM = "bnorm -n 2 -c 8 -H 6 -W 6 -m 1 --forw 1 -s 1 -r 1"
LAYER = "convfp16 -n 8 -c 64 -H 14 -W 14 -k 64 -p 1 -q 1 -F 1"  # on most GPUs, with a workspace


@pytest.fixture
def torch(language):
    return pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    monkeypatch.setenv("FINFARM_DB", str(tmp_path / "finfarm.db"))


def sample(command, seed=0, **settings):
    """Small integers for the inputs, and the outputs that they should give."""
    problem, random = parse_problem(command)[0].problem, np.random.default_rng(seed)
    inputs = {
        t.name: random.integers(0, 3, t.shape).astype(t.dtype.numpy)
        for t in problem.tensors
        if t.role.value != "out"
    }
    return inputs, reference(problem, inputs, {"epsilon": 1e-5, "momentum": 0.1, **settings})


def tensors(torch, inputs):
    return {name: torch.tensor(array, device=DEVICE) for name, array in inputs.items()}


class Elsewhere:
    """An array that says it is on this DLPack device."""

    def __init__(self, *device):
        self.__dlpack__, self.__dlpack_device__ = None, lambda: device


def test_threads_share_a_kernel():
    kernel, samples = finfarm.prepare(CONV), [sample(CONV, seed) for seed in range(32)]
    with ThreadPoolExecutor(4) as threads:
        outputs = threads.map(lambda each: kernel(**each[0]), samples)
    for found, (_, wanted) in zip(outputs, samples, strict=True):
        np.testing.assert_array_equal(found["y"], wanted["y"])


def test_a_setting_lasts_for_one_call():
    kernel = finfarm.prepare(NORM)
    for settings in ({"epsilon": 1.0, "momentum": 0.5}, {"momentum": 0.25}, {}):
        inputs, wanted = sample(NORM, **settings)
        for name, array in kernel(**inputs, **settings).items():
            np.testing.assert_allclose(array, wanted[name], atol=1e-5)


def test_wrong_names_shapes_and_types_are_named():
    kernel, (inputs, _) = finfarm.prepare(CONV), sample(CONV)
    for change, message in [
        ({"epsilon": 1}, "takes x, w; got epsilon, w, x"),
        ({"w": inputs["x"]}, r"w must have the shape \(2, 3, 1, 1\), not \(2, 3, 4, 5\)"),
        ({"x": inputs["x"].astype(float)}, "x must be float32, not float64"),
        ({"w": Elsewhere(10, 0)}, "w is on amd:0, but the first input is on the host"),
    ]:
        with pytest.raises(finfarm.RefusedError, match=message):
            kernel(**inputs | change)


@pytest.mark.slow
def test_tensors_are_used_where_they_lie(torch):
    inputs, wanted = sample(NORM, momentum=0.5)
    given = tensors(torch, inputs)
    found = finfarm.run(NORM, momentum=0.5, **given)
    assert found["running_mean"] is given["running_mean"]
    assert found.keys() == wanted.keys()
    for name, tensor in found.items():
        assert tensor.device == given["x"].device
        np.testing.assert_allclose(tensor.cpu(), wanted[name], atol=1e-5)


@pytest.mark.slow
def test_another_order_or_alignment_is_copied(torch):
    inputs, wanted = sample(CONV)
    x, w = tensors(torch, inputs).values()
    shifted = torch.cat([w.new_zeros(1), w.flatten()])[1:].view(w.shape)
    kernel = finfarm.prepare(CONV)
    for _ in range(2):
        y = kernel(x=x.contiguous(memory_format=torch.channels_last), w=shifted)["y"]
        np.testing.assert_array_equal(y.cpu(), wanted["y"])


@pytest.mark.slow
def test_later_calls_on_tensors_need_no_python(torch, language, monkeypatch):
    kernel = finfarm.prepare(NORM)
    kernel(**tensors(torch, sample(NORM)[0]))
    if language == "c++":
        monkeypatch.delattr(Program, "__call__")
    for settings in ({"epsilon": 1.0, "momentum": 0.5}, {"momentum": 1}, {}):
        inputs, wanted = sample(NORM, **settings)
        given = tensors(torch, inputs)
        found = kernel(**given, **settings)
        assert found.keys() == wanted.keys()
        assert found["running_var"] is given["running_var"]
        for name, tensor in found.items():
            np.testing.assert_allclose(tensor.cpu(), wanted[name], atol=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="the CPU stands in for an AMD GPU")
@pytest.mark.parametrize("cooperative", [False, True])
def test_the_launcher_calls_hip_with_each_launchs_shape(monkeypatch, cooperative):
    torch = pytest.importorskip("torch")
    shapes, (inputs, wanted) = drive_as_hip(open_device(), monkeypatch), sample(CONV)
    kernel = finfarm.prepare(CONV)
    plan = kernel._program.plan
    steps = tuple(replace(launch, cooperative=cooperative) for launch in plan.launches)
    monkeypatch.setattr(kernel._program, "plan", replace(plan, steps=steps))
    for _ in range(2):
        np.testing.assert_array_equal(kernel(**tensors(torch, inputs))["y"], wanted["y"])
    assert shapes == [(each.grid, block_shape(each), each.shared_bytes, cooperative) for each in steps]


@pytest.mark.slow
def test_the_launcher_is_built_once_however_many_ask(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    compiler = tmp_path / "compiler.sh"
    compiler.write_text(
        f'echo >> {tmp_path}/builds; sleep 0.3; while [ "$1" != -o ]; do shift; done; echo > "$2"'
    )
    monkeypatch.setenv("FINFARM_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", f"sh {compiler}")
    with ThreadPoolExecutor(4) as threads:  # each opens the lock's file itself, as a process would
        assert len(set(threads.map(lambda _: native._built(), range(4)))) == 1
    assert (tmp_path / "builds").read_text() == "\n"


@pytest.mark.slow
def test_without_a_compiler_python_launches(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("FINFARM_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    with pytest.warns(UserWarning, match="slower without its C\\+\\+ launcher: .*absent"):
        assert native._loaded.__wrapped__() is None


@pytest.mark.slow
def test_a_damaged_launcher_is_built_again_and_a_useless_one_is_done_without(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    compiler = tmp_path / "compiler.sh"
    compiler.write_text('while [ "$1" != -o ]; do shift; done; echo no library > "$2"')
    monkeypatch.setenv("FINFARM_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", f"sh {compiler}")
    native._built().write_text("no")
    assert native._built().read_text() == "no library\n"
    with pytest.warns(UserWarning, match="slower without its C\\+\\+ launcher"):
        assert native._loaded.__wrapped__() is None


@pytest.mark.slow
def test_wrong_tensors_are_named(torch):
    kernel, given = finfarm.prepare(NORM), tensors(torch, sample(NORM)[0])
    kernel(**given)
    for change, message in [
        ({"y": given["x"]}, "this problem takes"),
        ({"gain": 1.0}, "this problem takes"),
        ({"x": given["x"][:1]}, r"x must have the shape \(2, 8, 6, 6\), not \(1, 8, 6, 6\)"),
        ({"scale": given["scale"].half()}, "scale must be torch.float32, not torch.float16"),
        ({"bias": None}, "bias must be an array on"),
        ({"bias": Elsewhere(2, 7)}, "bias must be on .*, not nvidia:7"),
        ({"bias": Elsewhere(8, 0)}, "device that finfarm cannot use"),
        ({"running_var": given["scale"].repeat(2)[::2]}, "running_var is updated in place"),
    ]:
        with pytest.raises(finfarm.RefusedError, match=message):
            kernel(**given | change)


@pytest.mark.slow
def test_any_array_with_dlpack_is_taken(torch):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    inputs, wanted = sample(CONV)
    x, w = tensors(torch, inputs).values()
    y = finfarm.run(CONV, x=Foreign(x) if GPU else x, w=Foreign(w))["y"]
    np.testing.assert_array_equal(y.cpu(), wanted["y"])


@pytest.mark.slow
@on_gpu
def test_pytorchs_stream_and_graph(torch):
    kernel, (inputs, wanted) = finfarm.prepare(LAYER), sample(LAYER)
    source, given = tensors(torch, inputs), tensors(torch, sample(LAYER, 1)[0])
    kernel(**given)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a launch on any other stream would come before the copy
        late = {name: tensor.clone() for name, tensor in source.items()}
        np.testing.assert_array_equal(kernel(**late)["y"].cpu(), wanted["y"])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = finfarm.run(LAYER, **given)["y"]
    for name, tensor in given.items():
        tensor.copy_(source[name])
    graph.replay()
    np.testing.assert_array_equal(y.cpu(), wanted["y"])


@pytest.mark.slow
@on_gpu
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_cupys_arrays_stream_and_graph(torch, layout):
    cupy = pytest.importorskip("cupy")
    command = f"{LAYER} -I {layout} -f {layout} -O {layout}"
    kernel, (inputs, wanted), (others, later) = finfarm.prepare(command), sample(command), sample(command, 1)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        given = {name: cupy.asarray(array) for name, array in inputs.items()}
        np.testing.assert_array_equal(finfarm.run(command, **given)["y"].get(), wanted["y"])
        mixed = kernel(x=given["x"], w=torch.tensor(inputs["w"], device="cuda"))
        np.testing.assert_array_equal(mixed["y"].get(), wanted["y"])
        stream.begin_capture()
        y = kernel(**given)["y"]
        graph = stream.end_capture()
        for name, array in given.items():
            array.set(others[name])
        graph.launch(stream)
        np.testing.assert_array_equal(y.get(), later["y"])
        with pytest.raises(finfarm.RefusedError, match=r"w must be on \w+:0, not cpu"):
            kernel(x=given["x"], w=inputs["w"])
