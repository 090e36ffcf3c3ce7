"""The macros and arguments of a kernel that includes conv/epilogue.h. A plain convolution has none."""

from finfarm.core.plan import Argument, Buffer, Scalar, Setting
from finfarm.operations.conv.problem import Conv
from finfarm.solvers.sizes import Divisor


def epilogue_macros(p: Conv, dynamic: bool = False) -> dict[str, int | str]:
    if not p.epilogue:
        return {}
    macros: dict[str, int | str] = {
        **p.epilogue.macros,
        "FUSED": 1,
        "Y_ELEMENT": p.dtype.ctype,
        "Y_OFFSET": "u32" if p.y.size < 2**32 else "u64",
        "Y_CHANNELS": p.k,
        "Y_CHANNEL_STRIDE": p.y.strides[1],
    }
    if dynamic and not p.y_last:
        macros |= {"Y_CHANNEL_STRIDE": 0, "Y_PLANE": Divisor(p.y.strides[1])}
    return macros


def epilogue_arguments(p: Conv) -> tuple[Argument, ...]:
    if not p.epilogue:
        return ()
    return (
        Buffer("scale" if p.epilogue.scale else None),
        Buffer("bias" if p.epilogue.bias else None),
        Buffer("residual" if p.epilogue.add else None),
        Setting("negative_slope") if p.scalars else Scalar("float", 0.0),
    )
