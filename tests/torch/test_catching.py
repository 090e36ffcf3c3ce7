"""`collect` and `apply` catch the operation, however a model reaches it, and say what they caught."""

import warnings
from copy import deepcopy

import pytest

import finfarm
from tests.torch.support import DEVICE, assert_agree, assert_as_accurate, on_gpu, ran, step

models = pytest.importorskip("tests.torch.models")
nn = models.nn
pytestmark = pytest.mark.slow

CASES = {
    "a batch norm's subclass": (lambda: models.InvertedResidual(), (2, 8, 6, 6), 13),
    "a functional call": (lambda: models.StdConv2d(8, 8, 3), (2, 8, 6, 6), 5),
    "a convolution's subclass": (lambda: models.CausalConv3d(8, 8, 3), (1, 8, 3, 4, 4), 3),
    "1D and weight norm": (lambda: models.AudioStem(), (2, 8, 12), 8),
    "group norm": (lambda: models.ResnetBlock(), (2, 8, 6, 6), 10),
    "no image and no scale": (lambda: nn.BatchNorm1d(8, affine=False), (6, 8), 2),
    "instance norm": (lambda: nn.InstanceNorm2d(8, affine=True), (2, 8, 6, 6), 2),
}


def applied(torch, model, shape, dtype=None, **options):
    import finfarm.torch

    theirs = models.randomised(model).to(DEVICE, dtype)
    finfarm.torch.apply(ours := deepcopy(theirs), **options)
    return ours, theirs, torch.randn(shape, device=DEVICE, dtype=dtype)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("error:finfarm")
def test_every_pass_is_caught(torch, all_tuned, case, half):
    make, shape, passes = CASES[case]
    ours, theirs, x = applied(torch, make(), shape, torch.float16 if half else None, strict=True)
    with finfarm.torch.collect(example := deepcopy(theirs)) as problems:
        step(example, x)
    assert_as_accurate(ours, theirs, x)
    report = finfarm.torch.report()
    assert (len(problems), report.share) == (passes, 1)
    assert sorted(row.problem for row in report.rows for _ in range(row.calls)) == sorted(problems)
    assert_as_accurate(ours.eval(), theirs.eval(), x, learn=False)
    assert finfarm.torch.report().share == 1


def test_16_bit_vectors_and_1d_on_real_kernels(torch, stored, launched):
    theirs = nn.Sequential(nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8), nn.GroupNorm(2, 8)).to(
        DEVICE, torch.float16
    )
    x = torch.randn(2, 8, 10, device=DEVICE, dtype=torch.float16)
    with finfarm.torch.collect(example := deepcopy(theirs)) as problems:
        step(example, x)
    finfarm.torch.apply(ours := deepcopy(theirs), db=stored(problems), strict=True)
    assert_as_accurate(ours, theirs, x)
    assert launched == ["y", "y", "y", "dx", "dx", "dx", "dw"]


def test_a_bias_is_added_after_a_winner_that_has_none(torch, all_tuned):
    all_tuned.wins = lambda problem: not problem.epilogue
    assert_as_accurate(*applied(torch, nn.Conv2d(8, 8, 3), (2, 8, 6, 6)))
    assert ran() == ["Conv2d: F", "Conv2d: B", "Conv2d: W"]


@pytest.mark.parametrize("name", ["cudnn_batch_norm", "miopen_batch_norm"])
def test_the_vendors_batch_norms_are_read_as_pytorch_declares_them(torch, all_tuned, name):
    from finfarm.torch import norm, route, router

    def call(op, **given):
        arguments = [given.get(each.name) for each in getattr(torch.ops.aten, op).default._schema.arguments]
        built = route.Route(arguments, "", False, True, False)
        built.finish(norm.VENDORS[f"aten::{op}"](built, *arguments))
        results = built(arguments)
        assert len(results) == len(getattr(torch.ops.aten, op).default._schema.returns)
        return results

    router.use(all_tuned)
    layer = models.randomised(nn.BatchNorm2d(8, eps=0.5, momentum=0.3)).to(DEVICE)
    x, dy = torch.randn(2, 2, 8, 3, 3, device=DEVICE)
    given = {"input": x, "epsilon": 0.5, **deepcopy(layer.state_dict())}
    y, mean, inv_std, *_ = call(name, training=True, exponential_average_factor=0.3, **given)
    gradients = call(f"{name}_backward", grad_output=dy, save_mean=mean, save_var=inv_std, **given)
    wanted = layer(x := x.clone().requires_grad_())
    assert_agree([y, given["running_var"]], [wanted.detach(), layer.running_var])
    assert_agree(gradients, torch.autograd.grad(wanted, (x, *layer.parameters()), dy))


def test_other_models_stay_untouched_in_both_directions(torch, all_tuned):
    ours, theirs, x = applied(torch, nn.Conv2d(8, 8, 3, bias=False), (2, 8, 6, 6))
    (theirs(x) + ours(x) + theirs(x)).sum().backward()
    assert [row.calls for row in finfarm.torch.report().rows] == [1, 1]
    finfarm.torch.remove(ours)
    ours(x).sum().backward()
    assert [row.calls for row in finfarm.torch.report().rows] == [1, 1]
    assert vars(ours).keys() == vars(theirs).keys()
    assert not ours._forward_hooks


def test_a_layer_that_fails_leaves_no_scope_behind(torch, all_tuned):
    ours, theirs, x = applied(torch, nn.Conv2d(8, 8, 3), (2, 8, 6, 6))
    with pytest.raises(RuntimeError, match="channels"):
        ours(x[:, :3])
    theirs(x)
    assert ran() == []


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_a_method_other_than_forward(torch, all_tuned, reentrant):
    from torch.utils.checkpoint import checkpoint

    ours, theirs, x = applied(torch, models.Bottleneck(8, 8), (2, 8, 6, 6))
    for model in (ours, theirs):
        checkpoint(model.forward, x.requires_grad_(), use_reentrant=reentrant).sin().sum().backward()
    assert_agree(*([each.grad for each in model.parameters()] for model in (ours, theirs)))
    assert len(ran()) == 10


def test_the_report_gives_each_layers_kernel_or_why_not(torch, all_tuned):
    all_tuned.wins = lambda problem: problem.k == 24
    model = nn.Sequential(nn.Conv2d(8, 24, 1, bias=False), nn.Conv2d(24, 1, 1), nn.BatchNorm2d(1))
    ours, _, x = applied(torch, model, (2, 8, 6, 6), batch_norm=False)
    with pytest.warns(UserWarning, match="-k 1 .* in the layer 1 is not tuned"), torch.no_grad():
        ours(x), ours(x)
    report = finfarm.torch.report()
    rows = [(row.layer, row.calls, row.reason, row.gain) for row in report.rows]
    assert rows == [("0", 2, None, 2), ("1", 2, "not tuned", None), ("2", 2, "batch_norm=False", None)]
    assert report.share == 2 * 8 * 24 / (2 * 8 * 24 + 2 * 24 + 5)
    assert report.missed == [report.rows[1].problem]
    assert "PyTorch (not tuned)" in str(report)
    assert str(report).endswith("ran 2 of 6 calls to convolutions and norms, with 87.9% of their FLOPs")


@pytest.mark.parametrize(
    ("layer", "dtype", "message"),
    [
        (nn.Conv2d(8, 8, 3), "float32", "none of the FLOPs .* not tuned"),
        (nn.Conv2d(8, 8, 3), "float64", "none of the FLOPs .* no kernels for torch.float64"),
        (nn.Linear(6, 6), "float32", "no convolution or norm"),
    ],
)
def test_little_coverage_warns_once_or_raises(torch, all_tuned, layer, dtype, message):
    all_tuned.wins = lambda problem: False
    ours, _, x = applied(torch, layer, (2, 8, 6, 6), getattr(torch, dtype))
    with warnings.catch_warnings(record=True, action="always") as caught:
        step(ours, x), step(ours, x[:1])
    assert len(caught) == 1
    finfarm.torch.apply(ours, strict=True)
    for _ in range(2):
        with pytest.raises(finfarm.RefusedError, match=message.removeprefix("none of the FLOPs .* ")):
            ours(x)
    with pytest.raises(UserWarning, match=message):
        raise caught[0].message


def test_strict_mode_raises_from_a_backward_pass(torch, stored, language):
    ours, x = nn.Conv2d(4, 8, 3, padding=1, bias=False).to(DEVICE), torch.randn(2, 4, 6, 6, device=DEVICE)
    with finfarm.torch.collect(ours) as problems:
        ours(x)
    finfarm.torch.apply(ours, db=stored(problems), strict=True)
    y = ours(x)
    with pytest.raises(finfarm.RefusedError, match=r"-F 4.* is not tuned"):
        y.sum().backward()


@on_gpu
def test_default_fp32_is_tf32(torch, all_tuned, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    ours, theirs, x = applied(torch, nn.Conv2d(64, 64, 3), (4, 64, 14, 14), strict=True)
    assert_agree(step(ours, x), step(theirs, x), half=True)
    assert ["--tf32 1" in row.problem for row in finfarm.torch.report().rows] == 3 * [not torch.version.hip]
