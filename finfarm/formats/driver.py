"""MIOpenDriver commands: reading one, and writing the canonical one for a problem."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from finfarm.formats import fields as shared
from finfarm.formats.fields import BNORM_COMMANDS, CONV_COMMANDS, DIRECTION_BITS, Fields, shown
from finfarm.formats.records import Request
from finfarm.problems import BatchNorm, Conv, Direction, DType, Phase, Problem, RefusedError
from finfarm.problems.conv import output_size
from finfarm.problems.tensor import layout_name

_RUN_TOGETHER = re.compile(f"[0-9A-Za-z]+(?:{'|'.join(CONV_COMMANDS | BNORM_COMMANDS)})")


@dataclass(frozen=True)
class Flags:
    """A command's flags: the field that each spelling sets, and the defaults."""

    names: Mapping[str, str]
    defaults: Mapping[str, str]

    @staticmethod
    def of(table: str) -> "Flags":
        """Each entry of the table is `spelling,…,field` with an optional `=default`."""
        names: dict[str, str] = {}
        defaults: dict[str, str] = {}
        for entry in table.split():
            spellings, _, default = entry.partition("=")
            field = spellings.split(",")[-1]
            names |= {f"-{name}" if len(name) == 1 else f"--{name}": field for name in spellings.split(",")}
            defaults |= {field: default} if default else {}
        return Flags(names, defaults)

    def read(self, words: Sequence[str]) -> dict[str, str]:
        """Every flag takes a value, and the last repeat wins."""
        given = {}
        rest = iter(words)
        for word in rest:
            flag, joined, value = word.partition("=")
            name = self.names.get(flag.lower() if flag.startswith("--") else flag)
            if name is None:
                cause = "unknown flag" if flag.startswith("-") else "expected a flag, not"
                raise RefusedError(f"{cause} {shown(flag)}")
            value = value if joined else next(rest, "")
            if not value or value in self.names:
                raise RefusedError(f"{flag} has no value")
            if _RUN_TOGETHER.fullmatch(value):
                raise RefusedError(
                    f"two commands run together at {shown(value)}: the line ends were lost, as by `curl -d`"
                )
            given[name] = value
        return given


CONV = Flags.of("""
    n,batchsize=100 c,in_channels=3 k,out_channels=32 g,group_count=1 _,spatial_dim=2
    !,in_d=32 H,in_h=32 W,in_w=32 @,fil_d=3 y,fil_h=3 x,fil_w=3 out_d out_h out_w
    $,pad_d=0 p,pad_h=0 q,pad_w=0 z,pad_mode r,pad_val
    #,conv_stride_d=1 u,conv_stride_h=1 v,conv_stride_w=1 ^,dilation_d=1 l,dilation_h=1 j,dilation_w=1
    m,conv_mode,mode=conv %,trans_output_pad_d=0 Y,trans_output_pad_h=0 X,trans_output_pad_w=0
    I,in_layout f,wei_layout,fil_layout O,out_layout Z,tensor_vect L,vector_length F,forw=0 b,bias
    U,in_cast_type R,wei_cast_type T,out_cast_type M,math_type
    i,iter V,verify t,time w,wall s,search S,solution G,gpualloc P,printconv
    o,dump_output d,in_data e,weights a,in_bias D,dout_data C,verification_cache
""")
BNORM = Flags.of("""
    n,batchsize=32 c,in_channels=3 D,!,in_d=0 H,in_h=32 W,in_w=32 m,mode=0 F,forw b,back s,save r,run
    L,layout,in_layout out_layout I,inverse_variance f,activ_mode x,activ_alpha y,activ_beta z,activ_gamma
    A,alpha B,beta i,iter V,verify t,time w,wall P,printconv
""")


def parse(words: Sequence[str], *, logged: bool = False, call: Direction | None = None) -> list[Request]:
    """The problems of `CMD FLAG VALUE…`, one for each direction.

    `logged` says that MIOpen's logger printed the command, and `call` is the pass that its prefix names.
    """
    name = words[0].lower()
    dtype = shared.element_type(name)
    if name in CONV_COMMANDS:
        given = CONV.read(words[1:])
        requests, last = _convs(given, dtype, logged, call), "conv_stride_w"
    else:
        given = BNORM.read(words[1:])
        requests, last = [_batch_norm(given, dtype, logged)], "forw"
    if not given or (logged and last not in given):
        return [request.noting("the command looks cut off; defaults fill the rest") for request in requests]
    return requests


def _convs(given: dict[str, str], dtype: DType, logged: bool, call: Direction | None) -> list[Request]:
    values: dict[str, object] = {**CONV.defaults, **given}
    fields = Fields(values, "--")
    fields.unsupported("tensor_vect", "a vectorised layout")
    fields.unsupported("vector_length", "a vectorised layout", plain=1)
    fields.unsupported("pad_val", "padding with anything but zeros")
    for side in ("in", "wei", "out"):
        fields.unsupported(f"{side}_cast_type", "casting a tensor", plain=-1)

    notes = []
    depth = max(Fields(given, "--").number(name, 1) for name in ("in_d", "fil_d"))
    if fields.number("spatial_dim") == 2 and depth > 1:
        notes.append("the depth is ignored, because --spatial_dim is not 3")
    if logged and str(values["mode"]).lower().startswith("trans"):
        if (groups := fields.number("group_count")) > 1:
            values["out_channels"] = fields.number("out_channels") * groups
            notes.append(
                "the logger prints one group's -k for a transposed convolution; it is multiplied by -g"
            )
        if max(fields.axes("conv_stride", 3)) > 1:
            notes.append("the logger drops a transposed convolution's output padding; it is taken as 0")

    bits = int(fields.choice("forw", tuple("01234567")))
    bits = bits or (DIRECTION_BITS[call] if call else 1 if dtype is DType.INT8 else 7)
    return [
        shared.conv(fields, dtype, direction, same_rounds_up=False).noting(*notes)
        for direction, bit in DIRECTION_BITS.items()
        if bits & bit
    ]


def _batch_norm(given: dict[str, str], dtype: DType, logged: bool) -> Request:
    fields = Fields({**BNORM.defaults, **given}, "--")
    fields.unsupported("activ_mode", "a fused activation")
    fields.unsupported("alpha", "scaling the result", plain=1)
    fields.unsupported("beta", "blending with the old output")
    fields.choice("mode", ("0", "1"))
    phase = shared.phase_of(fields)
    if phase is Phase.INFERENCE:
        fields.unsupported("inverse_variance", "inference from an inverse variance")
    request = shared.batch_norm(fields, dtype, phase, 3 if fields.number("in_d") else 2)
    if phase is not Phase.BACKWARD and fields.switch("back"):
        return request.noting("with both --forw and --back, MIOpenDriver runs the forward pass only")
    if logged and phase is Phase.TRAINING and fields.switch("save") != fields.switch("run"):
        return request.noting(
            "-s and -r are read as printed, though MIOpen's logger swapped them up to 3.3.0"
        )
    return request


def command(problem: Problem) -> str:
    """The canonical driver command: reading it gives the problem back."""
    commands = CONV_COMMANDS if isinstance(problem, Conv) else BNORM_COMMANDS
    name = next(name for name, dtype in commands.items() if dtype is problem.dtype)
    flags = _conv_flags(problem) if isinstance(problem, Conv) else _batch_norm_flags(problem)
    return " ".join(["MIOpenDriver", name, *(f"{flag} {value}" for flag, value in flags.items())])


def _conv_flags(conv: Conv) -> dict[str, object]:
    def axes(flags: str, sizes: tuple[int, ...]) -> dict[str, int]:
        return dict(zip(flags.split()[-conv.dims :], sizes, strict=True))

    usual = map(output_size, conv.image, conv.filter, conv.pad, conv.stride, conv.dilation)
    outs = zip(axes("--out_d --out_h --out_w", conv.out).items(), usual, strict=True)
    layouts = {"--in_layout": conv.x_last, "--fil_layout": conv.w_last, "--out_layout": conv.y_last}
    return {
        "-n": conv.n,
        "-c": conv.c,
        **axes("--in_d -H -W", conv.image),
        "-k": conv.k,
        **axes("--fil_d -y -x", conv.filter),
        **axes("--pad_d -p -q", conv.pad),
        **axes("--conv_stride_d -u -v", conv.stride),
        **axes("--dilation_d -l -j", conv.dilation),
        **{flag: size for (flag, size), expected in outs if size != expected},
        **({"--spatial_dim": 3} if conv.dims == 3 else {}),
        **{flag: layout_name(conv.dims, last) for flag, last in layouts.items() if not conv.channels_first},
        "-m": "conv",
        "-g": conv.groups,
        "-F": DIRECTION_BITS[conv.direction],
    }


def _batch_norm_flags(norm: BatchNorm) -> dict[str, object]:
    return {
        "-n": norm.n,
        "-c": norm.c,
        **dict(zip(("-D", "-H", "-W")[-norm.dims :], norm.image, strict=True)),
        "-m": int(norm.spatial),
        "--forw": {Phase.TRAINING: 1, Phase.INFERENCE: 2, Phase.BACKWARD: 0}[norm.phase],
        "-b": int(norm.phase is Phase.BACKWARD),
        "-s": int(norm.saved),
        "-r": int(norm.running or norm.phase is Phase.INFERENCE),
        **({"--layout": layout_name(norm.dims, True)} if norm.channels_last else {}),
    }
