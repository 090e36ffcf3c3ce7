"""MIOpen's perf-db key for a batch norm."""

import re
from dataclasses import replace

from finfarm.operations.batchnorm.problem import BatchNorm, Phase
from finfarm.operations.epilogue import KEY_SUFFIX, Epilogue
from finfarm.operations.fields import LAYOUT, NUMBER, TYPE, check_sizes, key_dtype, key_layout

PATTERN = re.compile(f"[23]x(?:{NUMBER}x){{5}}(?:[01]x){{3}}{LAYOUT}x(?:Trn|Inf|Bwd)x{TYPE}x[01]{KEY_SUFFIX}")


def parse_key(key: str) -> BatchNorm:
    plain, _, steps = key.partition("_")
    *numbers, layout, name, dtype, mode = plain.split("x")
    dims, n, c, height, width, depth, save, running, use_saved = map(int, numbers)
    norm = BatchNorm(Phase(name), key_dtype(dtype), n, c, (depth, height, width)[-dims:], mode == "1")
    return replace(
        check_sizes(norm),
        epilogue=Epilogue.parse_key_suffix(steps),
        channels_last=key_layout(layout),
        saved={Phase.TRAINING: save, Phase.INFERENCE: 0, Phase.BACKWARD: use_saved}[norm.phase] == 1,
        running=norm.phase is Phase.TRAINING and running == 1,
    )
