"""Named values, as driver commands, test commands and Fin jobs give them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from finfarm.core import DType, RefusedError
from finfarm.core.errors import shown
from finfarm.core.operation import P

# The parts of MIOpen's keys, as patterns
NUMBER = "[0-9]{1,18}"
LAYOUT = "[NCDHW]{4,5}(?:c[48]?)?"
TYPE = "(?:(?:FP|BF|INT|TF)[0-9]{1,2}){1,3}"

PERF_COLUMNS = (
    *("spatial_dim", "in_channels", "in_h", "in_w", "in_d", "fil_h", "fil_w", "fil_d", "out_channels"),
    *("batchsize", "pad_h", "pad_w", "pad_d", "conv_stride_h", "conv_stride_w", "conv_stride_d"),
    *("dilation_h", "dilation_w", "dilation_d", "bias", "group_count", "layout", "data_type", "direction"),
)
"""The fields of a perf-db key, which are also the columns of an SQLite perf-db's `config` table."""

_WHOLE = re.compile(r"([+-]?[0-9]{1,18})(\.0*)?")


def whole(value: object, name: str) -> int:
    match = _WHOLE.fullmatch(str(value).strip())
    if not match:
        raise RefusedError(f"{name} must be a whole number of at most 18 digits, not {shown(value)}")
    return int(match[1])


@dataclass(frozen=True)
class Fields:
    """Values by their long driver names. A message names a field with `prefix` in front."""

    values: Mapping[str, object]
    prefix: str

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def get(self, name: str, default: object = None) -> object:
        if (value := self.values.get(name)) is not None:
            return value
        if default is None:
            raise RefusedError(f"{self.prefix}{name} is missing")
        return default

    def number(self, name: str, default: int | None = None) -> int:
        return whole(self.get(name, default), self.prefix + name)

    def axes(self, stem: str, dims: int) -> tuple[int, ...]:
        return tuple(self.number(f"{stem}_{axis}") for axis in "dhw"[-dims:])

    def choice(self, name: str, choices: Iterable[str], default: str | None = None) -> str:
        value = self.get(name, default)
        given = str(value).strip().lower().removesuffix(".0")
        for choice in choices:
            if choice.lower() == given:
                return choice
        raise RefusedError(f"{self.prefix}{name} must be one of {', '.join(choices)}, not {shown(value)}")

    def switch(self, name: str) -> bool:
        return self.choice(name, ("0", "1", "false", "true"), "0") in ("1", "true")

    def channels_last(self, name: str, dims: int) -> bool:
        layout = str(self.get(name, "")).strip().upper() or "NCHW"
        if re.match(r"CHWN|NCHWC|NCHW_VECT", layout):
            raise RefusedError(f"the layout {shown(self.get(name))} is unsupported")
        names = ("NCHW", "NHWC", "NCDHW", "NDHWC")[: 2 * dims - 2]
        return (layout if layout in names else self.choice(name, names)).endswith("C")

    def unsupported(self, name: str, what: str, plain: int = 0) -> None:
        """Refuse a variant that no solver covers, unless the field has its `plain` value."""
        if str(self.get(name, plain)).lower() not in (str(plain), f"{plain}.0", "", "false"):
            raise RefusedError(f"{what} is unsupported ({self.prefix}{name} is {shown(self.get(name))})")


def check_sizes(problem: P) -> P:
    for tensor in problem.tensors:
        if min(tensor.shape, default=1) < 1:
            raise RefusedError(f"{tensor.name} is empty: its shape is {tensor.shape}")
        if tensor.nbytes >= 2**63:
            raise RefusedError(f"{tensor.name} is too large: its size in bytes does not fit in 64 bits")
    return problem


def key_layout(layout: str) -> bool:
    """Whether the layout that a key names is channels last."""
    if layout not in ("NCHW", "NHWC", "NCDHW", "NDHWC"):
        raise RefusedError(f"the layout {layout} is unsupported")
    return layout.endswith("C")


def key_dtype(name: str) -> DType:
    if name not in (*DType, "INT8INT8INT32"):
        raise RefusedError(f"the data type {name} is unsupported")
    return DType.INT8 if name == "INT8INT8INT32" else DType(name)
