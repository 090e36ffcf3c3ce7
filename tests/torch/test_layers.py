"""Models on finfarm's kernels against the same models on PyTorch's, on the CPU or on FINFARM_TEST_DEVICE."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

import finfarm
from finfarm.db import Store
from finfarm.jobs.exchange.bundling import gather
from finfarm.jobs.exchange.selection import Selection
from finfarm.solvers import registry
from tests.torch.support import DEVICE, assert_agree, on_gpu

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:finfarm")]


@pytest.fixture
def pair(torch, stored):
    """Gives a model on PyTorch, a copy on finfarm, and a step that returns what can be compared."""

    def make(model, shape, last=False, half=False, **options):
        order = (
            {4: torch.channels_last, 5: torch.channels_last_3d}[len(shape)]
            if last
            else torch.contiguous_format
        )
        theirs = model.to(DEVICE, memory_format=order)
        x = torch.randn(shape, device=DEVICE).contiguous(memory_format=order)

        def step(model):
            given = x.clone().requires_grad_()
            model.zero_grad()
            with torch.autocast(DEVICE, torch.float16, enabled=half, cache_enabled=False):
                y = model(given)
            y.float().sin().sum().backward()
            return [y.detach(), given.grad, *(p.grad for p in model.parameters()), *model.buffers()]

        with finfarm.torch.collect(example := deepcopy(theirs)) as problems:
            step(example)
        db = stored(problems, **options)
        finfarm.torch.apply(ours := deepcopy(theirs), db=db)
        return SimpleNamespace(theirs=theirs, ours=ours, step=step, x=x, problems=problems, db=db)

    return make


def small(torch, channels=4):
    nn = torch.nn
    return nn.Sequential(
        nn.Conv2d(channels, 2 * channels, 3, padding=1, bias=False), nn.BatchNorm2d(2 * channels)
    )


def test_three_lines_train_as_pytorch_does(torch, tmp_path, launched):
    theirs = small(torch).to(DEVICE)
    ours, x = deepcopy(theirs), torch.randn(2, 4, 6, 6, device=DEVICE)

    with finfarm.torch.collect(example := deepcopy(ours)) as problems:
        example(x).sum().backward()
    report = finfarm.tune(
        *problems, budget=0.01, solvers=["ConvDirect", "BatchNormSplit"], db=tmp_path / "db"
    )
    finfarm.torch.apply(ours, db=tmp_path / "db")

    assert (len(report.results), report.errors) == (4, [])  # x needs no gradient
    assert type(example[0]) is torch.nn.Conv2d
    for model in (theirs, ours):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        for _ in range(20):
            optimizer.zero_grad()
            model(x).sin().mean().backward()
            optimizer.step()
    assert launched == 20 * ["y", "y", "dx", "dw"]
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_agree(ours.state_dict().values(), theirs.state_dict().values())


@pytest.mark.parametrize(("last", "half"), [(False, False), (True, True)])
def test_layouts_and_autocast(torch, pair, launched, last, half):
    p = pair(small(torch), (2, 4, 6, 6), last, half)
    found, wanted = p.step(p.ours), p.step(p.theirs)
    assert launched == ["y", "y", "dx", "dx", "dw"]
    assert all(("NHWC" in command) == last and ("fp16" in command) == half for command in p.problems)
    assert found[0].stride() == wanted[0].stride()
    assert_agree(found, wanted, half)


@pytest.mark.parametrize(
    ("kind", "arguments", "shape"),
    [
        ("Conv2d", {"kernel_size": (3, 1), "padding": "same", "dilation": 2, "groups": 2}, (2, 4, 6, 5)),
        ("Conv2d", {"kernel_size": 2, "padding": "same"}, (2, 4, 6, 5)),
        ("Conv3d", {"kernel_size": 2, "padding": (0, 1, 2), "padding_mode": "reflect"}, (1, 4, 3, 4, 5)),
        (
            "ConvTranspose2d",
            {"kernel_size": 3, "stride": 2, "output_padding": 1, "groups": 2},
            (2, 4, 3, 4),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions_with_a_bias(torch, pair, launched, kind, arguments, shape):
    p = pair(getattr(torch.nn, kind)(4, 6, **arguments), shape)
    assert_agree(p.step(p.ours), p.step(p.theirs))
    assert sorted(launched) == ["dw", "dx", "y"]


@pytest.mark.parametrize(
    ("arguments", "passes"),
    [({"momentum": None, "eps": 0.1}, 2), ({"track_running_stats": False}, 2), ({"affine": False}, 2)],
)
def test_batch_norms_options(torch, pair, launched, arguments, passes):
    p = pair(torch.nn.BatchNorm2d(8, **arguments), (2, 8, 6, 6))
    for _ in range(3):
        p.x.add_(1)
        assert_agree(p.step(p.ours), p.step(p.theirs))
    assert len(launched) == 3 * passes
    assert_agree(p.step(p.ours.eval()), p.step(p.theirs.eval()))


def test_inference_from_a_bundle(torch, stored, launched, tmp_path):
    theirs, x = small(torch).to(DEVICE), torch.randn(2, 4, 6, 6, device=DEVICE)
    theirs(x)
    ours = deepcopy(theirs.eval())
    with torch.inference_mode(), finfarm.torch.collect(ours) as problems:
        ours(x)
    with Store(stored(problems)) as store:
        (tmp_path / "bundle").write_bytes(gather(store, Selection())[0].pack())
    finfarm.torch.apply(ours, bundle=tmp_path / "bundle")
    with torch.inference_mode():
        assert_agree([ours(x)], [theirs(x)])
    assert launched == ["y", "y"]


@pytest.mark.parametrize(
    ("lost", "left"), [(("32-F", "Bwd"), ["y", "dx", "dw"]), (("-W", "Trn"), ["y", "dx", "dx"])]
)
def test_the_vendor_keeps_the_passes_that_it_won(torch, pair, launched, lost, left):
    p = pair(small(torch), (2, 4, 6, 6), vendor_ms=lambda p: 0.5 if any(w in p.key for w in lost) else 2)
    assert_agree(p.step(p.ours), p.step(p.theirs))
    assert launched == left


def test_what_was_not_tuned_is_pytorchs_and_so_are_its_errors(torch, pair, launched):
    p = pair(small(torch), (2, 4, 6, 6))
    with pytest.warns(UserWarning, match="-n 1 .* in the layer 0: not tuned"):
        assert torch.equal(p.ours(p.x[:1]), p.theirs(p.x[:1]))
    assert torch.equal(p.ours[0](p.x[0]), p.theirs[0](p.x[0]))
    assert p.ours[0](p.x[:0]).shape == (0, 8, 6, 6)
    with pytest.raises(RuntimeError, match="channels"):
        p.ours(p.x[:, :3])
    with pytest.raises(ValueError, match="more than 1 value"):
        p.ours(p.x[:1, :, :1, :1])
    assert launched == []
    assert_agree(*(torch.func.vmap(model[0])(p.x[None]) for model in (p.ours, p.theirs)))
    assert launched == ["y"]


def test_a_tensor_that_outlived_its_transform(torch, pair):
    p, kept = pair(small(torch), (2, 4, 6, 6)), []
    torch.func.grad(lambda x: kept.append(x) or x.sum())(p.x)
    assert_agree([p.ours(kept[0])], [p.theirs(p.x)])


def test_strided_inputs_second_derivatives_and_threads(torch, pair, launched):
    p = pair(small(torch), (2, 4, 6, 6))

    def penalty(model):
        x = p.x.transpose(2, 3).requires_grad_()
        [slope] = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    with ThreadPoolExecutor(1) as thread:
        assert_agree(thread.submit(penalty, p.ours).result(), penalty(p.theirs))
    assert launched[:2] == ["y", "y"]


@pytest.mark.parametrize("last", [False, True])
def test_gradients_with_no_memory_of_their_own(torch, pair, language, last):
    from torch.testing._internal.two_tensor import TwoTensor

    p = pair(small(torch), (2, 4, 6, 6), last)
    dy, inputs = torch.randn(3, 2, 8, 6, 6, device=DEVICE), (p.x, p.theirs[0](p.x).detach())

    def slopes(layer, x):
        y = layer(x.requires_grad_())
        grad = partial(torch.autograd.grad, inputs=x, retain_graph=True)
        return [
            *grad(y.sgn().sum()),  # PyTorch's zeros have the address 0
            *grad(y, grad_outputs=dy, is_grads_batched=True),
            grad(y, grad_outputs=TwoTensor(dy[0], -dy[0]))[0].b,
        ]

    for ours, theirs, x in zip(p.ours, p.theirs, inputs, strict=True):
        # PyTorch's own gradient of cuDNN's channels-last batch norm cannot be batched.
        with torch.backends.cudnn.flags(enabled=not last or ours is p.ours[0], allow_tf32=False):
            assert_agree(slopes(ours, x), slopes(theirs, x))


def test_running_statistics_that_are_not_aligned(torch, pair, language):
    p = pair(small(torch), (2, 4, 6, 6))
    p.ours[1].running_var = torch.ones(9, device=DEVICE)[1:]
    assert_agree(p.step(p.ours), p.step(p.theirs))


@pytest.mark.parametrize("kind", ["Conv2d", "ConvTranspose2d"])
def test_sizes_that_are_not_spelt_out(torch, pair, kind):
    p = pair(getattr(torch.nn, kind)(4, 4, 3, padding=1), (2, 4, 6, 6))
    for change in ({"stride": 1}, {"padding": (1,)}, {"dilation": [1, 1]}):
        vars(ours := deepcopy(p.ours)).update(change)
        assert_agree(p.step(ours), p.step(p.theirs))


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_forward_mode_keeps_its_tangent(torch, stored):
    theirs, x = small(torch).to(DEVICE).eval(), torch.randn(2, 4, 6, 6, device=DEVICE)
    ours, forward_ad = deepcopy(theirs), torch.autograd.forward_ad
    with torch.no_grad():
        with finfarm.torch.collect(ours) as problems:
            ours(x)
        finfarm.torch.apply(ours, db=stored(problems))
        with forward_ad.dual_level():
            x = forward_ad.make_dual(x, x.cos())
            assert_agree(*(forward_ad.unpack_dual(model(x)) for model in (ours, theirs)))


def test_a_model_can_be_pickled_and_given_back(torch, pair, launched):
    p = pair(small(torch), (2, 4, 6, 6))
    copy = pickle.loads(pickle.dumps(p.ours))
    assert repr(copy) == repr(p.theirs)
    copy(p.x)
    finfarm.torch.remove(copy)
    copy(p.x)
    assert launched == ["y", "y"]
    assert [type(layer) for layer in copy] == [type(layer) for layer in p.theirs]


def test_a_kernel_that_does_not_repeat_yields_to_the_deterministic_setting(
    torch, pair, launched, monkeypatch
):
    for solver in registry().values():
        monkeypatch.setattr(
            solver, "plan", lambda *a, plan=solver.plan: replace(plan(*a), deterministic=False)
        )
    p = pair(small(torch), (2, 4, 6, 6))
    p.step(p.ours)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    p.step(p.ours)
    assert launched == ["y", "y", "dx", "dx", "dw"]


@on_gpu
def test_winners_in_true_fp32_yield_to_tf32(torch, pair, launched, monkeypatch):
    p = pair(small(torch), (2, 4, 6, 6))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    p.step(p.ours)
    assert launched == ["y", "dx"]


def test_a_tuned_step_needs_no_python_for_its_gradients(torch, pair, language, monkeypatch):
    from finfarm.torch.route import Route

    p = pair(small(torch), (2, 4, 6, 6))
    p.step(p.ours)
    in_python, run = [], Route.__call__
    monkeypatch.setattr(Route, "__call__", lambda *arguments: in_python.append(1) or run(*arguments))
    p.step(p.ours)
    assert len(in_python) == (0 if language == "c++" else 4)
    assert [(row.calls, row.reason) for row in finfarm.torch.report().rows] == 5 * [(2, None)]


@pytest.mark.parametrize(("last", "half"), [(False, False), (True, True)])
def test_opcheck(torch, pair, launched, last, half):
    p = pair(small(torch), (2, 4, 6, 6), last, half)
    convolution, norm = p.ours
    x, w = (t.detach().to(torch.float16 if half else torch.float32) for t in (p.x, convolution.weight))
    window, ops = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1), torch.ops.finfarm
    y, scale = ops.convolution(x, w, *window), norm.weight.detach()
    cases = [
        (ops.convolution, (x.clone().requires_grad_(), w.clone().requires_grad_(), *window)),
        (ops.convolution_backward, (y, x, w, [True, True], *window)),
        (
            ops.batch_norm,
            (y.clone().requires_grad_(), norm.weight, norm.bias, *list(norm.buffers())[:2], 0.1, 1e-5),
        ),
        (ops.batch_norm_backward, (y.clone(), y, scale, scale.clone(), scale.clone(), 1e-5)),
    ]
    for op, arguments in cases:
        launched.clear()
        torch.library.opcheck(op.default, arguments)
        assert launched


@pytest.mark.full
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile_without_a_graph_break(torch, pair, launched, backend):
    p = pair(small(torch), (2, 4, 6, 6), last=True, half=True)
    torch.compiler.reset()
    compiled = torch.compile(p.ours, fullgraph=True, backend=backend)
    for _ in range(2):
        assert_agree(p.step(compiled), p.step(p.theirs), half=True)
    assert launched == 2 * ["y", "y", "dx", "dx", "dw"]


def test_compile_with_changing_shapes_and_nothing_tuned(torch, tmp_path):
    nn = torch.nn
    layers = [
        nn.Conv3d(4, 6, 3, padding="same", bias=False),
        nn.BatchNorm3d(6, momentum=None),
        nn.ReLU(inplace=True),
    ]
    theirs = nn.Sequential(*layers, nn.ConvTranspose3d(6, 4, 2, 2)).to(
        DEVICE, memory_format=torch.channels_last_3d
    )
    finfarm.torch.apply(ours := deepcopy(theirs), db=tmp_path / "empty.db")
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", dynamic=True)
    for size in (2, 3, 5):
        x = torch.randn(size, 4, 3, size, 4, device=DEVICE)
        for model in (compiled, theirs):
            model(x).sin().sum().backward()
    assert_agree(*([*(p.grad for p in m.parameters()), *m.buffers()] for m in (ours, theirs)))


@on_gpu
@pytest.mark.parametrize("last", [False, True])
def test_a_captured_step_follows_its_input(torch, pair, launched, last):
    p = pair(small(torch, 64), (8, 64, 14, 14), last, half=True)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        p.step(p.ours)
    with torch.cuda.graph(graph, stream=side):
        found = p.step(p.ours)
    p.step(p.theirs)
    p.x.normal_()
    graph.replay()
    assert len(launched) == 10
    assert_agree(found, p.step(p.theirs), half=True)


def test_an_operators_result_may_be_changed_in_place(torch):
    x, w = (torch.randn(2, 2, 3, 3, device=DEVICE, requires_grad=True) for _ in range(2))
    ops, ones = torch.ops.finfarm, torch.ones(2, device=DEVICE)
    y = ops.convolution(x, w, [1, 1], [1, 1], [1, 1], False, [0, 0], 1).relu_()
    ours = ops.batch_norm(y, ones, ones, None, None, 0.1, 1e-5)[0].relu_()
    z = torch.conv2d(x, w, padding=1).relu()
    theirs = torch.nn.functional.batch_norm(z, None, None, ones, ones, training=True).relu()
    assert_agree(*([each, *torch.autograd.grad(each.sin().sum(), (x, w))] for each in (ours, theirs)))
