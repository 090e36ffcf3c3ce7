"""Inputs that several test modules share."""

import os
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st

from finfarm.core import DType
from finfarm.operations.batchnorm.problem import BatchNorm, Phase
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.operations.epilogue import NO_EPILOGUE, Activation, Epilogue

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)

CONV_CONFIG = {
    **{"cmd": "conv", "direction": "F", "mode": "conv", "spatial_dim": 2, "group_count": 1},
    **{"batchsize": 2, "in_channels": 4, "out_channels": 6, "in_h": 8, "in_w": 8, "fil_h": 3, "fil_w": 3},
    **{"pad_h": 1, "pad_w": 1, "conv_stride_h": 1, "conv_stride_w": 1, "dilation_h": 1, "dilation_w": 1},
    **{"in_d": 1, "fil_d": 1, "pad_d": 0, "conv_stride_d": 0, "dilation_d": 0},
    **{"in_layout": "NCHW", "wei_layout": "NCHW", "out_layout": "NCHW"},
}
CONV_KEY = "4-8-8-3x3-6-8-8-2-1x1-1x1-1x1-0-NCHW-FP32-F"
BNORM_CONFIG = {
    **{"cmd": "bnormfp16", "batchsize": 4, "in_channels": 3, "in_d": 1, "in_h": 4, "in_w": 4},
    **{"mode": 1, "forw": 1, "back": 0, "save": 1, "run": 1, "in_layout": "NCHW"},
}


def job(*steps, config=CONV_CONFIG, **changes):
    """A Fin job. A change to one of the config's keys, except direction, goes there."""
    inner = {name: changes.pop(name) for name in list(changes) if name in config and name != "direction"}
    outer = {"steps": list(steps or ["applicability"]), "arch": "gfx908:sram-ecc+:xnack-", "num_cu": 120}
    return outer | {"config_tuna_id": 7, "direction": 1, "config": config | inner} | changes


def corpus(pattern):
    root = os.environ.get("FINFARM_CORPUS") or pytest.skip("FINFARM_CORPUS is not set")
    paths = sorted(Path(root).glob(pattern))
    assert paths
    return paths


@st.composite
def problems(draw):
    dims, size, flag = draw(st.sampled_from([2, 3])), st.integers(1, 300), st.booleans()
    floats = [DType.FP32, DType.FP16, DType.BF16]

    def axes(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(dims))

    def epilogue(bias):
        return (
            Epilogue(bias, draw(flag), draw(st.sampled_from([None, *Activation])), bias and draw(flag))
            if draw(flag)
            else NO_EPILOGUE
        )

    if draw(st.integers(0, 3)) == 0:
        phase = draw(st.sampled_from(Phase))
        saved, running = draw(flag) and phase is not Phase.INFERENCE, draw(flag) and phase is Phase.TRAINING
        sizes = (draw(size), draw(size), axes(1, 99))
        return BatchNorm(
            phase,
            draw(st.sampled_from(floats)),
            *sizes,
            draw(flag),
            draw(flag),
            saved,
            running,
            epilogue(False),
        )
    direction, groups = draw(st.sampled_from(Direction)), draw(st.integers(1, 4))
    dtype = draw(st.sampled_from(floats + [DType.INT8] * (direction is Direction.FORWARD)))
    channels = (draw(size), draw(size) * groups, draw(size) * groups)
    shape = (axes(1, 20), axes(1, 7), axes(1, 20), axes(0, 3), axes(1, 3), axes(1, 3))
    steps = epilogue(draw(flag)) if direction is Direction.FORWARD and dtype in floats else NO_EPILOGUE
    additions = (steps, dtype is DType.FP32 and draw(flag))
    return Conv(direction, dtype, *channels, *shape, groups, draw(flag), draw(flag), draw(flag), *additions)
