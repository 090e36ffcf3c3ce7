"""MIOpen's fusions that are a convolution with an epilogue: the driver's CBAInfer, and Tuna's `fusion_mode`."""

from collections.abc import Sequence
from math import isclose

from finfarm.core import DType, RefusedError
from finfarm.core.errors import shown
from finfarm.core.request import Request
from finfarm.operations.conv.fields import conv
from finfarm.operations.conv.problem import Direction
from finfarm.operations.epilogue import NEGATIVE_SLOPE, Activation, Epilogue
from finfarm.operations.fields import Fields
from finfarm.operations.flags import RUN_FLAGS, Flags, with_cut_off_note

COMMANDS = {"cbainfer": DType.FP32, "cbainferfp16": DType.FP16, "cbainferbfp16": DType.BF16}
FLAGS = Flags.of(f"""
    n,batchsize=32 c,in_channels=3 k,out_channels=32 g,group_count=1 _,spatial_dim=2
    !,in_d=1 H,in_h=32 W,in_w=32 @,fil_d=3 y,fil_h=3 x,fil_w=3 $,pad_d=0 p,pad_h=0 q,pad_w=0 z,pad_mode r,pad_val
    #,conv_stride_d=1 u,conv_stride_h=1 v,conv_stride_w=1 ^,dilation_d=1 l,dilation_h=1 j,dilation_w=1
    I,in_layout f,fil_layout O,out_layout m,activmode,activ_mode A,alpha B,beta G,gamma M,bnmode D,dot_graph
    {RUN_FLAGS} F,J,fusion_mode=0
""")

_MODES = {4: (True, True), 5: (False, True), 6: (True, False)}  # whether each has a bias, and an activation
_OTHER_MODES = {
    0: "convolution, bias, batch norm and activation",
    1: "convolution, batch norm and activation",
    2: "batch norm and activation",
    3: "convolution and batch norm",
}
_ACTIVATIONS = (
    *("none", "logistic", "tanh", "relu", "soft relu", "abs", "power", "clipped relu", "leaky relu", "elu"),
    "clamp",
)


def parse(words: Sequence[str], logged: bool) -> list[Request]:
    if logged and words[1:3] in (["-F", "2"], ["-J", "2"]):  # its other flags are batch norm's
        raise _other_mode(2, "--")
    given = FLAGS.read(words[1:])
    fields = Fields({**FLAGS.defaults, **given}, "--")
    fields.unsupported("pad_val", "padding with anything but zeros")
    steps, notes = epilogue(fields)
    if logged and steps.activation and "activ_mode" not in fields:
        notes.append("the logger leaves out the activation; it is taken as relu")
    if logged and "-F" in words:  # the later loggers, which print -J, name the type correctly
        notes.append(
            "the type is read as printed, though this logger called fp16 CBAInfer, and bf16 CBAInferfp16"
        )
    values = {**fields.values, "mode": "conv", "epilogue": ",".join(steps.steps)}
    if given.get("pad_mode") == "conv":  # the driver's name for the default
        del values["pad_mode"]
    request = conv(Fields(values, "--"), COMMANDS[words[0]], Direction.FORWARD, same_rounds_up=False)
    return with_cut_off_note([request.noting(*notes)], given, "conv_stride_w" if logged else None)


def epilogue(fields: Fields) -> tuple[Epilogue, list[str]]:
    """What `fusion_mode`, `activ_mode`, `alpha` and `beta` select, with notes."""
    mode = int(fields.choice("fusion_mode", tuple("0123456")))
    if mode in _OTHER_MODES:
        raise _other_mode(mode, fields.prefix)
    bias, activates = _MODES[mode]
    activation = _activation(fields) if activates else None
    notes = []
    if activation is Activation.LEAKY_RELU and not isclose(
        slope := _real(fields, "alpha", 1), NEGATIVE_SLOPE
    ):
        notes.append(f"leaky_relu takes its slope at run time: pass negative_slope={slope:g}")
    return Epilogue(bias=bias, activation=activation), notes


def _other_mode(mode: int, prefix: str) -> RefusedError:
    instead = "write it as bnorm --forw 2 --epilogue relu" if mode == 2 else "modes 4, 5 and 6 are read"
    return RefusedError(
        f"fused {_OTHER_MODES[mode]} is unsupported ({prefix}fusion_mode is {mode}); {instead}"
    )


def _activation(fields: Fields) -> Activation | None:
    name = _ACTIVATIONS[int(fields.choice("activ_mode", [str(at) for at in range(len(_ACTIVATIONS))], "3"))]
    if name in ("clipped relu", "clamp"):
        alpha = _real(fields, "alpha", 1)
        low, high = (alpha, _real(fields, "beta", 0)) if name == "clamp" else (0, alpha)
        if (low, high) != (0, 6):
            raise RefusedError(
                f"a fused {name} from {low:g} to {high:g} is unsupported; from 0 to 6 it is relu6"
            )
        return Activation.RELU6
    if name not in ("none", "relu", "leaky relu"):
        raise RefusedError(f"the fused activation {name} is unsupported")
    return None if name == "none" else Activation(name.replace(" ", "_"))


def _real(fields: Fields, name: str, default: float) -> float:
    try:
        return float(str(fields.get(name, default)))
    except ValueError:
        raise RefusedError(f"{fields.prefix}{name} must be a number, not {shown(fields.get(name))}") from None
