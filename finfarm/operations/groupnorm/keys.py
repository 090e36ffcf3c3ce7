"""A group norm's key."""

import re

from finfarm.operations.epilogue import KEY_SUFFIX, Epilogue
from finfarm.operations.fields import LAYOUT, NUMBER, TYPE, check_sizes, key_dtype, key_layout
from finfarm.operations.groupnorm.problem import GroupNorm

PATTERN = re.compile(f"groupnorm-[23]x(?:{NUMBER}x){{6}}{LAYOUT}x(?:Fwd|Bwd)x{TYPE}x[01]{KEY_SUFFIX}")


def parse_key(key: str) -> GroupNorm:
    plain, _, steps = key.removeprefix("groupnorm-").partition("_")
    *numbers, layout, direction, dtype, mode = plain.split("x")
    dims, n, c, height, width, depth, groups = map(int, numbers)
    return check_sizes(
        GroupNorm(
            key_dtype(dtype),
            n,
            c,
            (depth, height, width)[-dims:],
            groups,
            backward=direction == "Bwd",
            affine=mode == "1",
            channels_last=key_layout(layout),
            epilogue=Epilogue.parse_key_suffix(steps),
        )
    )
