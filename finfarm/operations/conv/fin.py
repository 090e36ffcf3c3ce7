"""A convolution in Fin's jobs and output."""

from collections.abc import Mapping
from typing import Any

from finfarm.core import RefusedError
from finfarm.core.operation import FinTerms
from finfarm.core.request import Request
from finfarm.core.tensor import layout_name
from finfarm.operations.conv import fusion
from finfarm.operations.conv.fields import COMMANDS, DIRECTION_BITS, conv
from finfarm.operations.conv.keys import fin_key, network_config
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.operations.fields import Fields

_PASSES = {
    Direction.FORWARD: "Fwd",
    Direction.BACKWARD_DATA: "BwdData",
    Direction.BACKWARD_WEIGHTS: "BwdWeights",
}


def parse(command: str, config: Mapping[str, Any], bits: int | None) -> Request:
    given = Fields(config, "config.")
    given.channels_last("wei_layout", 3)  # refused under its own name, before it is renamed
    notes: list[str] = []
    fused: dict[str, object] = {}
    if command in fusion.COMMANDS or given.number("fusion_mode", -1) != -1:  # Tuna writes -1 for none
        mode = given.number("activ_mode", given.number("activMode", -1))
        steps, notes = fusion.epilogue(
            Fields({**config, "activ_mode": None if mode == -1 else mode}, "config.")
        )
        fused = {"epilogue": ",".join(steps.steps)}
        bits = 0 if bits is None and "direction" not in given else bits
    if "bias" not in str(fused.get("epilogue")):
        given.unsupported("bias", "a bias without fusion_mode 4 or 6")
    numbered = {0: Direction.FORWARD, **{bit: name for name, bit in DIRECTION_BITS.items()}}
    if "direction" in given or bits is None:
        direction = Direction(given.choice("direction", tuple(Direction)))
        if bits and bits != DIRECTION_BITS[direction]:
            notes.append(f"config.direction {direction} decides, as in Fin; the job's direction is {bits}")
    elif bits in numbered:
        direction = numbered[bits]
    else:
        raise RefusedError(f"direction must be 1 (forward), 2 (data) or 4 (weights), not {bits}")

    output_pads = [f"trans_output_pad_{axis}" for axis in "dhw"]
    values = {
        "mode": config.get("conv_mode"),
        "fil_layout": config.get("wei_layout"),
        **config,
        **fused,
        "group_count": max(given.number("group_count"), 1),
        **dict.fromkeys(output_pads, 0),
        **dict.fromkeys(("out_d", "out_h", "out_w")),
    }
    dtype = (COMMANDS | fusion.COMMANDS)[command]
    request = conv(Fields(values, "config."), dtype, direction, same_rounds_up=True)
    if request.names and any(given.number(name, 0) for name in output_pads):
        notes.append("the output padding is taken as 0, as in Fin")
    return request.noting(*notes)


def terms(problem: Conv) -> FinTerms:
    first = problem.x if problem.direction is Direction.FORWARD else problem.y
    direction = list(Direction).index(problem.direction)
    layout = layout_name(problem.dims, first.channels_last)
    return FinTerms(fin_key(problem), network_config(problem), direction, layout, obeys_dynamic_only=True)


def algorithm(problem: Conv, method: str) -> str:
    return f"miopenConvolution{_PASSES[problem.direction]}Algo{method}"
