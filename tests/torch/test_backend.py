"""`torch.compile(backend="finfarm")`. Most tests run the rewritten graph without Inductor's code generation."""

import re
import tomllib
from copy import deepcopy
from importlib.metadata import EntryPoint
from pathlib import Path
from random import Random

import pytest

import finfarm
from finfarm.db import Store
from finfarm.jobs.exchange.bundling import gather
from finfarm.jobs.exchange.selection import Selection
from tests.torch.support import DEVICE, assert_agree, assert_as_accurate, on_gpu, ran, step

models = pytest.importorskip("tests.torch.models")
nn, F = models.nn, models.F
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:finfarm")]


@pytest.fixture
def compiled(torch, monkeypatch, request):
    """Gives a compiled copy of a model, the model, and an input. On a GPU, Inductor always takes part."""
    from finfarm.runtime import internals
    from finfarm.torch.backend import backend

    def without_inductor(graph, inputs, *_):
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def make(model, shape=(2, 8, 6, 6), dtype=None, last=False, inductor=False, dynamic=None, **options):
        if DEVICE == "cpu" and not inductor:
            monkeypatch.setattr(internals, "compile_with_inductor", without_inductor)
        order = torch.channels_last if last else torch.preserve_format
        theirs = models.randomised(model).to(DEVICE, dtype, memory_format=order)
        x = torch.randn(shape, device=DEVICE, dtype=dtype).to(memory_format=order)
        options = {"budget": 0} | options
        ours = torch.compile(
            deepcopy(theirs), backend=backend, fullgraph=True, dynamic=dynamic, options=options
        )
        return ours, theirs, x

    torch.compiler.reset()
    return make


def forward_passes():
    return [each for each in ran() if each.split()[1] in ("F", "Trn", "Fwd")]


def convs(function, count=1):
    return models.Function(function, **{"abc"[i]: nn.Conv2d(8, 8, 3, padding=1) for i in range(count)})


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["finfarm"]
    assert EntryPoint("finfarm", target, "").load().__name__ == "finfarm"


def test_pytorchs_private_names_are_in_one_module():
    package = Path(finfarm.__file__).parent
    private = re.compile(r"\b(torch|aten)(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-z]")
    assert [each.name for each in package.rglob("*.py") if private.search(each.read_text())] == [
        "internals.py"
    ]


@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_residual_block_in_training(compiled, all_tuned, inductor):
    ours, theirs, x = compiled(models.Bottleneck(), last=True, inductor=inductor)
    assert_as_accurate(ours, theirs, x, autocast=True)
    assert sorted(ran()) == sorted(
        [
            *(f"{layer}: {way}" for layer in ("conv1", "conv2", "downsample.0") for way in "FBW"),
            *("bn1: Trn relu", "bn2: Trn", "downsample.1: Trn add relu"),
            *("bn1: Bwd relu", "bn2: Bwd", "downsample.1: Bwd"),
        ]
    )


@pytest.mark.parametrize("inductor", [False, True])
def test_folded_batch_norms_follow_every_change_of_the_weights(torch, compiled, all_tuned, inductor):
    """The 1×1 filters are channels-last as they are. The 3×3 ones are copied, and so scaled on the way."""
    ours, theirs, x = compiled(models.Bottleneck(8, 8).eval(), dtype=torch.float16, inductor=inductor)
    assert_as_accurate(ours, theirs, x, learn=False)
    assert all("NHWC" in row.problem for row in finfarm.torch.report().rows)
    assert ran() == ["conv1: F scale bias relu", "conv2: F bias add relu"]
    for model in (ours, theirs):
        model.conv1.weight.data.neg_()  # no version counter sees these
        model.bn2.running_var.data.mul_(4)
    assert_as_accurate(ours, theirs, x, learn=False)


def test_a_winner_without_a_scale_takes_scaled_weights(compiled, all_tuned):
    all_tuned.wins = lambda problem: not problem.epilogue.scale
    assert_as_accurate(*compiled(models.Bottleneck(8, 8).eval()), learn=False)
    assert ran() == ["conv1: F bias relu", "conv2: F bias add relu"]


def test_a_frozen_batch_norm_is_folded_in_training(compiled, all_tuned):
    assert_as_accurate(*compiled(models.Bottleneck(8, 8).eval()))
    assert forward_passes() == ["conv1: F bias relu", "conv2: F bias add relu"]


def test_an_inverted_residual_with_16_bit_parameters(torch, compiled, all_tuned):
    assert_as_accurate(*compiled(models.InvertedResidual(), dtype=torch.float16))
    assert forward_passes() == ["dw: F", "bn1: Trn silu", "gate: F bias", "pw: F", "bn2: Trn add"]


@pytest.mark.parametrize("learn", [False, True])
def test_a_decoders_block(torch, compiled, all_tuned, learn):
    ours, theirs, x = compiled(models.ResnetBlock(), dtype=torch.float16)
    assert_as_accurate(ours, theirs, x, learn=learn)
    assert forward_passes() == ["norm1: Fwd silu", "conv1: F bias", "norm2: Fwd silu", "conv2: F bias add"]


@pytest.mark.parametrize(
    ("shape", "conv", "how", "way"),
    [
        ((2, 4, 16, 32), nn.Conv2d(4, 6, 3, padding=1), {"scale_factor": 2.0}, "B"),
        (
            (2, 4, 32, 17),
            nn.Conv2d(4, 2, (2, 5), padding=(0, 3)),
            {"size": (96, 17), "mode": "nearest-exact"},
            "B",
        ),
        ((1, 2, 4, 16, 16), nn.Conv3d(2, 2, 3, padding="same"), {"scale_factor": (1, 2, 2)}, "B"),
        ((4, 2, 256), nn.Conv1d(2, 4, 7, padding=3), {"scale_factor": 4}, "B"),
        ((64, 2, 4, 4), nn.Conv2d(2, 2, 3), {"scale_factor": 3.2}, "F bias"),
        ((2, 4, 16, 32), nn.Conv2d(4, 2, 3), {"scale_factor": 2, "mode": "bilinear"}, "F bias"),
        ((2, 4, 16, 32), nn.Conv2d(4, 2, 3, stride=2), {"scale_factor": 2}, "F bias"),
        ((2, 4, 4, 4), nn.Conv2d(4, 2, 3), {"scale_factor": 2}, "F bias"),
    ],
)
def test_upsampling_becomes_a_transposed_convolution(compiled, all_tuned, shape, conv, how, way):
    """Squared, because the step's own gradients nearly cancel in the bias's sum."""
    model = models.Function(lambda m, x: m.conv(F.interpolate(x, **how)).square(), conv=conv)
    assert_as_accurate(*compiled(model, shape))
    assert ran()[0] == f"conv: {way}"


@pytest.mark.parametrize("seed", range(30))
def test_max_pooling_picks_what_pytorch_picks(torch, seed):
    from finfarm.torch.backend import pooling

    pick = Random(seed).randint
    size, stride = (pick(1, 3), pick(1, 3)), (pick(1, 4), pick(1, 4))
    window = (size, stride, [pick(0, each // 2) for each in size])
    x = torch.randint(3, (2, 3, pick(3, 9), pick(3, 9))).float().to(memory_format=torch.channels_last)
    x[0, 1, 1, 2] = torch.nan
    ours, theirs = (pool(x.requires_grad_(), *window) for pool in (pooling.max_pool2d, F.max_pool2d))
    dy = torch.randn_like(theirs)
    assert "MaxPoolBackward" in ours.grad_fn.name()
    found, wanted = ([y, *torch.autograd.grad(y, x, dy)] for y in (ours, theirs))
    torch.testing.assert_close(found, wanted, equal_nan=True)


def test_a_stem_with_max_pooling(compiled, all_tuned):
    stem = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    assert_as_accurate(*compiled(stem, force_layout_optimization=True))


def test_upsampling_with_no_winner_keeps_its_precision(torch, compiled, all_tuned):
    all_tuned.wins = lambda problem: False
    model, shape = convs(lambda m, x: m.a(F.interpolate(x, scale_factor=2))), (1, 8, 32, 32)
    with pytest.warns(UserWarning, match="not tuned"):
        assert_as_accurate(*compiled(model, shape), autocast=True, learn=False)
    ours, theirs, x = compiled(model, shape, torch.float64)
    with pytest.warns(UserWarning, match="no kernels for torch.float64"):
        torch.testing.assert_close(ours(x), theirs(x), rtol=0, atol=1e-12)


def test_what_is_detached_gets_no_gradient(torch, compiled, all_tuned):
    def function(m, x):
        total = m.a(x) + x
        with torch.no_grad():
            target = total / 1
        return m.b(x).detach() * m.c(x) * target

    assert_as_accurate(*compiled(convs(function, 3), force_layout_optimization=True))


def test_a_division_by_one_hides_no_activation(compiled, all_tuned):
    assert_as_accurate(*compiled(convs(lambda m, x: ((m.a(x) + x) / 1.0).relu_())))
    assert forward_passes() == ["a: F bias add relu"]


def test_1d_transposed_and_weight_norm(torch, compiled, all_tuned):
    ours, theirs, x = compiled(models.AudioStem(), (2, 8, 12), force_layout_optimization=True)
    assert_as_accurate(ours, theirs, x)
    assert ran()[:3] == ["conv: F bias", "norm: Fwd leaky_relu", "up: B"]


def test_each_activation_after_a_norm_and_a_residual(torch, compiled, all_tuned):
    activations = [F.hardswish, F.gelu, nn.ReLU6(inplace=True), lambda z: F.leaky_relu(z, -0.3)]

    def function(m, x):
        for layer, activation in zip(m.norms, activations, strict=True):
            x = activation(torch.add(x, layer(x * 3)))
        return F.gelu(F.instance_norm(x), approximate="tanh")

    assert_as_accurate(
        *compiled(models.Function(function, norms=nn.ModuleList(nn.GroupNorm(2, 8) for _ in range(4))))
    )
    steps = [each.partition(": Fwd")[2].strip() for each in forward_passes()]
    assert steps == ["add hardswish", "add gelu", "add relu6", "add leaky_relu", ""]


def changes_the_input_first(m, x):
    y = m.a(x := x * 2)
    x.add_(1)
    return (y + x).relu()


def adds_into_what_is_read_again(m, x):
    row = (x := x * 2)[0]
    x += m.a(x.sin())
    return x * row


def writes_through_a_view(m, x):
    y = m.b(m.a(x))
    y.view(2, -1)[:, :5].zero_()
    return y.cos()


def writes_to_a_contiguous_copy(m, x):
    pixels = (y := m.a(x)).permute(0, 2, 3, 1).contiguous()
    pixels += 1
    return pixels.sum(3) * y.sum(1)


def writes_to_a_reshaped_copy(m, x):
    return (y := m.a(x)).permute(0, 2, 3, 1).reshape(-1, 8).relu_().mean() * y


def returns_a_matrix(m, x):
    return m.a(x)[0, :, 0].tanh()


def calls_aten(m, x):
    aten = models.torch.ops.aten
    y = m.a(x)
    aten.relu_.default(aten.view.default(y, [2, -1]))
    return y * m.b(x).view(size=(2, -1)).mean()


def selects_by_a_mask(m, x):
    return m.a(x)[x[:, 0, 0, 0].abs() < 9]


def drops_the_activations_result(m, x):
    y = m.b(m.a(x))
    y.relu_()
    return y.view(2, -1) * 2


def uses_it_twice(m, x):
    return (y := m.a(x)).relu() + y


@pytest.mark.parametrize(
    ("function", "passes"),
    [
        (changes_the_input_first, ["a: F bias"]),
        (adds_into_what_is_read_again, ["a: F bias"]),
        (writes_through_a_view, ["a: F bias", "b: F bias"]),
        (writes_to_a_contiguous_copy, ["a: F bias"]),
        (writes_to_a_reshaped_copy, ["a: F bias"]),
        (returns_a_matrix, ["a: F bias"]),
        (calls_aten, ["a: F bias", "b: F bias"]),
        (selects_by_a_mask, ["a: F bias"]),
        (drops_the_activations_result, ["a: F bias", "b: F bias relu"]),
        (uses_it_twice, ["a: F bias"]),
    ],
)
def test_aliases_and_writes_keep_their_meaning(compiled, all_tuned, function, passes):
    assert_as_accurate(*compiled(convs(function, 2), force_layout_optimization=True), learn=False)
    assert ran() == passes


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda m, x: m.a(x).unsqueeze_(0), "unsqueeze_"),
        (lambda m, x: models.torch.vmap(lambda s: m.a(x) * s)(x[:, 0, 0, 0]), "a torch.func transform"),
    ],
)
def test_a_graph_that_cannot_be_rewritten_runs_with_a_warning(compiled, all_tuned, function, named):
    with pytest.warns(UserWarning, match=f"uses {named}.* is left to Inductor"):
        assert_as_accurate(*compiled(convs(function), force_layout_optimization=True), learn=False)


def test_arguments_given_by_name(torch, compiled, all_tuned):
    window = {"stride": [1], "padding": [1], "dilation": [1], "output_padding": [0], "groups": 1}

    def function(m, x):
        y = torch.convolution(x, m.a.weight, None, transposed=False, **window)
        running = {"running_mean": m.b.bias, "running_var": m.a.bias + 1, "training": False, "momentum": 0.0}
        return torch.batch_norm(y, weight=m.b.bias, bias=None, **running, eps=0.1, cudnn_enabled=True)

    assert_as_accurate(*compiled(convs(function, 2)), learn=False)
    assert [each.partition(": ")[2] for each in ran()] == ["F scale bias"]


def test_checkpointed_layers(torch, compiled, all_tuned):
    from torch.utils.checkpoint import checkpoint

    model = models.Function(
        lambda m, x: checkpoint(m.block, x, use_reentrant=False), block=models.ResnetBlock()
    )
    assert_as_accurate(*compiled(model, force_layout_optimization=True))
    assert len(ran()) == 10


def test_what_has_no_winner_is_left_to_inductor(compiled, all_tuned):
    all_tuned.wins = lambda p: not p.epilogue and "-B" not in p.key and getattr(p, "filter", None) != (1, 1)
    with pytest.warns(UserWarning, match="only 4.% of the FLOPs|is not tuned"):
        assert_as_accurate(*compiled(models.Bottleneck(8, 8)))
    rows = finfarm.torch.report().rows
    assert [(row.layer, row.calls) for row in rows if row.solver] == 2 * [("conv2", 1)]
    assert len(rows) == 10


def test_a_plain_winner_serves_where_the_fused_one_is_missing(compiled, all_tuned):
    all_tuned.wins = lambda problem: not problem.epilogue
    assert_as_accurate(*compiled(models.Bottleneck(8, 8).eval()), learn=False)
    assert ran() == ["conv1: F", "conv2: F"]


def test_shapes_that_change_keep_their_winners_and_miss_on_pytorch(torch, compiled, all_tuned):
    all_tuned.wins = lambda problem: problem.n == 4
    ours, theirs, x = compiled(nn.Sequential(models.Bottleneck(8, 8), models.ResnetBlock()), (4, 8, 6, 6))
    assert_as_accurate(ours, theirs, x)
    whole = ran()
    with pytest.warns(UserWarning, match="-n 3 .*not tuned"):
        assert_as_accurate(ours, theirs, x[:3])
    assert ran() == []
    assert_as_accurate(ours, theirs, x)
    assert sorted(ran()) == sorted(whole)


def test_strict_mode_and_wrong_options(torch, compiled, all_tuned):
    all_tuned.wins = lambda problem: False
    for options, message in [
        ({"strict": True}, "none of the FLOPs"),
        ({"bugdet": 1}, "bugdet is not an option"),
        ({"budget": -1}, "budget must be 0 seconds or more"),
        ({"db": "a", "bundle": "b"}, "at most one of"),
    ]:
        ours, _, x = compiled(nn.Conv2d(8, 8, 3), **options)
        with pytest.raises(Exception, match=message):
            ours(x)


def test_an_applied_model_is_fused_all_the_same(compiled, all_tuned):
    ours, theirs, x = compiled(models.Bottleneck(8, 8).eval())
    finfarm.torch.apply(ours._orig_mod)
    assert_as_accurate(ours, theirs, x, learn=False)
    assert ran() == ["conv1: F scale bias relu", "conv2: F scale bias add relu"]


def test_it_tunes_once_and_then_follows_the_winners(torch, compiled, stored, tmp_path, capfd):
    model, db = nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU()), tmp_path / "finfarm.db"
    for _ in range(2):
        torch.compiler.reset()
        ours, theirs, x = compiled(model, (1, 2, 2, 2), db=db, budget=0.001, baseline=False, strict=True)
        assert_as_accurate(ours, theirs, x, learn=False)
    assert capfd.readouterr().err.count("tuning 1 problem") == 1
    [row] = finfarm.torch.report().rows
    assert (row.calls, row.solver) == (2, finfarm.find(row.problem, db=db).results[0].best.solver)

    with Store(db) as store:
        (bundle := tmp_path / "bundle").write_bytes(gather(store, Selection())[0].pack())
    finfarm.torch.apply(nn.Identity(), db=stored([row.problem], vendor_ms=lambda _: 1e-9))
    assert_as_accurate(ours, theirs, x, learn=False)  # the same compiled code
    assert [row.reason for row in finfarm.torch.report(clear=True).rows] == ["the vendor's kernel is faster"]

    assert_as_accurate(*compiled(model, (1, 2, 2, 2), bundle=bundle, strict=True), learn=False)
    assert ran() == ["0: F bias relu"]


@pytest.mark.full
def test_a_farm_tunes_what_is_missing(compiled, tmp_path):
    from benchmarks.farm import Farm

    with Farm(tmp_path) as farm:
        farm.serve().wait_for("worker started")
        options = {"server": farm.url, "budget": 0.001, "baseline": False, "strict": True}
        assert_as_accurate(*compiled(nn.Conv2d(2, 2, 1), (1, 2, 2, 2), **options), learn=False)
    assert ran() == ["Conv2d: F bias"]


@on_gpu
def test_a_captured_graph_follows_its_weights(torch, compiled, all_tuned):
    ours, theirs, x = compiled(models.Bottleneck(64, 64).eval(), (4, 64, 14, 14), torch.float16)
    step(ours, x, learn=False)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), torch.no_grad():
        y = ours(x)
    for model in (ours, theirs):
        model.bn1.weight.data.neg_()
    graph.replay()
    assert_agree([y], step(theirs, x, learn=False)[:1], half=True)


@on_gpu
def test_inductors_own_cuda_graphs_and_group_norm_under_autocast(torch, compiled, all_tuned):
    model = nn.Sequential(models.Bottleneck(8, 8), models.ResnetBlock())
    ours, theirs, x = compiled(model, **{"triton.cudagraphs": True})
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        assert_as_accurate(ours, theirs, x, autocast=True)
    assert "1.norm2: Fwd silu" in ran()


@pytest.mark.full
def test_a_pretrained_resnet50_gives_the_same_logits(torch, compiled, stored):
    """On finfarm's own kernels, with every batch norm folded."""
    hub, safetensors = pytest.importorskip("huggingface_hub"), pytest.importorskip("safetensors.torch")
    weights = safetensors.load_file(hub.hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))
    x = F.interpolate(torch.randn(1, 3, 8, 8, device=DEVICE), 64, mode="bicubic")

    def logits(**options):
        torch.compiler.reset()
        ours, theirs, _ = compiled(models.resnet50().eval(), **options)
        for model in (ours._orig_mod, theirs):
            model.load_state_dict(weights)
        return [step(model, x, learn=False)[:1] for model in (ours, theirs)]

    with pytest.warns(UserWarning, match="not tuned"):
        logits(db=stored([]))
    assert_agree(*logits(db=stored(finfarm.torch.report(clear=True).missed), strict=True))
    assert sum(" F scale bias" in each for each in ran()) == 53
