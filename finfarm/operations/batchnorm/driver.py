"""MIOpenDriver's batch-norm commands: reading one, and writing the canonical one."""

from collections.abc import Sequence

from finfarm.core import DType
from finfarm.core.request import Request
from finfarm.core.tensor import layout_name
from finfarm.operations.batchnorm.fields import COMMANDS, batch_norm, phase_of
from finfarm.operations.batchnorm.problem import BatchNorm, Phase
from finfarm.operations.fields import Fields
from finfarm.operations.flags import RUN_FLAGS, Flags, spell, with_cut_off_note

# MIOpen logged the mode as -M in ROCm 6.0 to 6.2.
FLAGS = Flags.of(f"""
    n,batchsize=32 c,in_channels=3 D,!,in_d=0 H,in_h=32 W,in_w=32 m,M,mode=0 F,forw b,back s,save r,run
    L,layout,in_layout out_layout I,inverse_variance f,activ_mode x,activ_alpha y,activ_beta z,activ_gamma
    A,alpha B,beta {RUN_FLAGS} Q,ping_pong_buffers P,printconv epilogue
""")


def parse(words: Sequence[str], logged: bool) -> list[Request]:
    given = FLAGS.read(words[1:])
    request = _batch_norm(given, COMMANDS[words[0]], logged)
    return with_cut_off_note([request], given, "forw" if logged else None)


def _batch_norm(given: dict[str, str], dtype: DType, logged: bool) -> Request:
    fields = Fields({**FLAGS.defaults, **given}, "--")
    fields.unsupported("activ_mode", "an activation given with -f, not --epilogue,")
    fields.unsupported("alpha", "scaling the result", plain=1)
    fields.unsupported("beta", "blending with the old output")
    fields.choice("mode", ("0", "1"))
    phase = phase_of(fields)
    if phase is Phase.INFERENCE:
        fields.unsupported("inverse_variance", "inference from an inverse variance")
    request = batch_norm(fields, dtype, phase, 3 if fields.number("in_d") else 2)
    if phase is not Phase.BACKWARD and fields.switch("back"):
        return request.noting("with both --forw and --back, MIOpenDriver runs the forward pass only")
    if logged and phase is Phase.TRAINING and fields.switch("save") != fields.switch("run"):
        return request.noting(
            "-s and -r are read as printed, though MIOpen's logger swapped them up to 3.3.0"
        )
    return request


def command(norm: BatchNorm) -> str:
    return spell(COMMANDS, norm.dtype, _flags(norm) | norm.epilogue.flags)


def _flags(norm: BatchNorm) -> dict[str, object]:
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
