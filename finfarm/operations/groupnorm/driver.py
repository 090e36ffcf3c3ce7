"""MIOpenDriver's group-norm commands: reading one, and writing the canonical one."""

from collections.abc import Mapping, Sequence

from finfarm.core import DType, RefusedError
from finfarm.core.errors import shown
from finfarm.core.request import Request
from finfarm.core.tensor import layout_name
from finfarm.operations.epilogue import Epilogue
from finfarm.operations.fields import Fields, check_sizes
from finfarm.operations.flags import RUN_FLAGS, Flags, spell, with_cut_off_note
from finfarm.operations.groupnorm.problem import EPSILON, GroupNorm

COMMANDS = {
    "groupnorm": DType.FP32,
    "groupnormfp16": DType.FP16,
    "groupnormbfp16": DType.BF16,
    "groupnormfp32": DType.FP32,  # as MIOpen's logger spells it
}
FLAGS = Flags.of(f"""
    n,batchsize=32 c,in_channels=32 D,in_d H,in_h W,in_w=14 g,num_groups=4 m,mode=0 F,forw=1 e,eps
    L,layout epilogue {RUN_FLAGS}
""")
DEFAULT_SIZE = 14  # the driver's, along each axis


def parse(words: Sequence[str], logged: bool) -> list[Request]:
    given = FLAGS.read(words[1:])
    fields = Fields({**FLAGS.defaults, **given}, "--")
    image = _image(given, fields)
    passes = {"0": (False, True), "1": (False,), "2": (True,)}[fields.choice("forw", ("0", "1", "2"))]
    problems = [
        GroupNorm(
            COMMANDS[words[0]],
            fields.number("batchsize"),
            fields.number("in_channels"),
            image,
            fields.number("num_groups"),
            backward=backward,
            affine=fields.choice("mode", ("0", "1")) == "1",
            channels_last=fields.channels_last("layout", len(image)),
            epilogue=Epilogue.parse(given.get("epilogue", "")),
        )
        for backward in passes
    ]
    requests = [Request(check_sizes(problem), notes=_epsilon_notes(given)) for problem in problems]
    return with_cut_off_note(requests, given, "forw" if logged else None)


def _image(given: Mapping[str, str], fields: Fields) -> tuple[int, ...]:
    """The logger prints only the axes that a tensor has, and the driver leaves out those that are 0."""
    if not given.keys() & {"in_d", "in_h", "in_w"}:
        return (DEFAULT_SIZE,) * 3
    depth, width = fields.number("in_d", 0), fields.number("in_w")
    if depth:
        return depth, fields.number("in_h", DEFAULT_SIZE), width
    return fields.number("in_h", 0) or 1, width


def _epsilon_notes(given: Mapping[str, str]) -> tuple[str, ...]:
    try:
        epsilon = float(given.get("eps", EPSILON))
    except ValueError:
        raise RefusedError(f"--eps must be a number, not {shown(given['eps'])}") from None
    return ("--eps is left out of the problem: its kernels take epsilon at run time",) * (epsilon != EPSILON)


def command(norm: GroupNorm) -> str:
    flags = {
        "-n": norm.n,
        "-c": norm.c,
        **dict(zip(("-D", "-H", "-W")[-norm.dims :], norm.image, strict=True)),
        "-g": norm.groups,
        "-m": int(norm.affine),
        "-F": 2 if norm.backward else 1,
        **({"--layout": layout_name(norm.dims, True)} if norm.channels_last else {}),
    }
    return spell(COMMANDS, norm.dtype, flags | norm.epilogue.flags)
