"""From named fields to a batch norm: the rules that driver commands and Fin jobs share."""

from finfarm.core import DType
from finfarm.core.request import Request
from finfarm.operations.batchnorm.problem import BatchNorm, Phase
from finfarm.operations.epilogue import Epilogue
from finfarm.operations.fields import Fields, check_sizes

COMMANDS = {"bnorm": DType.FP32, "bnormfp16": DType.FP16, "bnormbfp16": DType.BF16}


def batch_norm(fields: Fields, dtype: DType, phase: Phase, dims: int) -> Request:
    save, run = fields.switch("save"), fields.switch("run")
    notes = []
    if phase is Phase.BACKWARD and run and not save:
        notes.append(
            "backward never uses running statistics: -r 1 is read as -s 1 (saved statistics), "
            "which is what MIOpen's logger printed it for"
        )
    if phase is Phase.INFERENCE and save:
        notes.append(
            "inference has no saved statistics: -s 1 is read as running statistics, "
            "which is what MIOpen's logger printed it for"
        )
    problem = BatchNorm(
        phase,
        dtype,
        fields.number("batchsize"),
        fields.number("in_channels"),
        fields.axes("in", dims),
        spatial=fields.number("mode") != 0,
        channels_last=fields.channels_last("in_layout", dims),
        saved={Phase.TRAINING: save, Phase.INFERENCE: False, Phase.BACKWARD: save or run}[phase],
        running=run and phase is Phase.TRAINING,
        epilogue=Epilogue.parse(str(fields.get("epilogue", ""))),
    )
    return Request(check_sizes(problem), notes=tuple(notes))


def phase_of(fields: Fields) -> Phase:
    """The pass that `forw` and `back` select. Neither means training, and both mean forward only."""
    forward = fields.choice("forw", ("0", "1", "2"), "0")
    if forward == "0" and fields.switch("back"):
        return Phase.BACKWARD
    return Phase.INFERENCE if forward == "2" else Phase.TRAINING
