"""MIOpenDriver's convolution commands: reading one, and writing the canonical one."""

from collections.abc import Sequence
from dataclasses import replace

from finfarm.core import DType, RefusedError
from finfarm.core.request import Request
from finfarm.core.tensor import layout_name
from finfarm.operations.conv import fields as shared
from finfarm.operations.conv.fields import COMMANDS, DIRECTION_BITS
from finfarm.operations.conv.problem import Conv, Direction, output_size
from finfarm.operations.epilogue import Epilogue
from finfarm.operations.fields import Fields
from finfarm.operations.flags import RUN_FLAGS, Flags, spell, with_cut_off_note

FLAGS = Flags.of(f"""
    n,batchsize=100 c,in_channels=3 k,out_channels=32 g,group_count=1 _,spatial_dim=2
    !,in_d=32 H,in_h=32 W,in_w=32 @,fil_d=3 y,fil_h=3 x,fil_w=3 out_d out_h out_w
    $,pad_d=0 p,pad_h=0 q,pad_w=0 z,pad_mode r,pad_val
    #,conv_stride_d=1 u,conv_stride_h=1 v,conv_stride_w=1 ^,dilation_d=1 l,dilation_h=1 j,dilation_w=1
    m,conv_mode,mode=conv %,trans_output_pad_d=0 Y,trans_output_pad_h=0 X,trans_output_pad_w=0
    I,in_layout f,wei_layout,fil_layout O,out_layout Z,tensor_vect L,vector_length F,forw=0 b,bias
    U,in_cast_type R,wei_cast_type T,out_cast_type M,math_type epilogue tf32
    {RUN_FLAGS} Q,use_hip_graph N,init_output_nan s,search S,solution G,gpualloc P,printconv
    o,dump_output d,in_data e,weights a,in_bias D,dout_data C,verification_cache
""")
_CALLS = dict(zip(("forward", "backwarddata", "backwardweights"), Direction, strict=True))


def parse(words: Sequence[str], call: str) -> list[Request]:
    """One problem for each direction."""
    given = FLAGS.read(words[1:])
    requests = _convs(given, COMMANDS[words[0]], bool(call), _CALLS.get(call))
    return with_cut_off_note(requests, given, "conv_stride_w" if call else None)


def _convs(given: dict[str, str], dtype: DType, logged: bool, call: Direction | None) -> list[Request]:
    values: dict[str, object] = {**FLAGS.defaults, **given}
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
    bits = bits or (DIRECTION_BITS[call] if call else 1 if dtype is DType.INT8 or "epilogue" in fields else 7)
    if fields.number("bias", 0):
        if bits != DIRECTION_BITS[Direction.FORWARD]:
            raise RefusedError("the gradient of a bias is unsupported: -b 1 is read only with -F 1")
        values["epilogue"] = ",".join(replace(Epilogue.parse(given.get("epilogue", "")), bias=True).steps)
    return [
        shared.conv(fields, dtype, direction, same_rounds_up=False).noting(*notes)
        for direction, bit in DIRECTION_BITS.items()
        if bits & bit
    ]


def command(conv: Conv) -> str:
    additions = conv.epilogue.flags | ({"--tf32": "1"} if conv.tf32 else {})
    return spell(COMMANDS, conv.dtype, _flags(conv) | additions)


def _flags(conv: Conv) -> dict[str, object]:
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
