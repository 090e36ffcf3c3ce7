"""A batch norm in Fin's jobs and output."""

from collections.abc import Mapping
from typing import Any

from finfarm.core import DType, RefusedError
from finfarm.core.operation import FinTerms
from finfarm.core.request import Request
from finfarm.core.tensor import layout_name
from finfarm.operations.batchnorm.fields import batch_norm, phase_of
from finfarm.operations.batchnorm.problem import BatchNorm, Phase
from finfarm.operations.fields import Fields

_PHASE_LETTERS = {"F": Phase.TRAINING, "B": Phase.INFERENCE, "W": Phase.BACKWARD}
_PHASE_WORDS = {Phase.TRAINING: "training", Phase.INFERENCE: "inference", Phase.BACKWARD: "backward"}


def parse(config: Mapping[str, Any], dtype: DType, bits: int | None) -> Request:
    fields = Fields(config, "config.")
    flagged = phase_of(fields) if "forw" in fields or "back" in fields else None
    if bits is None:
        lettered = "direction" in fields or flagged is None
        phase = _PHASE_LETTERS[fields.choice("direction", _PHASE_LETTERS)] if lettered else phase_of(fields)
    elif 0 <= bits <= 7:
        phase = Phase.TRAINING if bits == 0 or bits & 1 else Phase.INFERENCE if bits & 2 else Phase.BACKWARD
    else:
        raise RefusedError(f"direction must be 1 (training), 2 (inference) or 4 (backward), not {bits}")
    request = batch_norm(fields, dtype, phase, 3 if fields.number("in_d", 1) > 1 else 2)
    if flagged is None or flagged is phase:
        return request
    chosen, other = _PHASE_WORDS[phase], _PHASE_WORDS[flagged]
    return request.noting(f"direction selects {chosen}, as in Fin, though forw and back say {other}")


def terms(problem: BatchNorm) -> FinTerms:
    direction, layout = list(Phase).index(problem.phase), layout_name(problem.dims, problem.channels_last)
    return FinTerms(problem.key, problem.key, direction, layout, obeys_dynamic_only=False)


def algorithm(problem: BatchNorm) -> str:
    if problem.phase is Phase.INFERENCE:
        return "miopenBatchNormalizationForwardInference"
    phase = "ForwardTraining" if problem.phase is Phase.TRAINING else "BackwardProp"
    return f"miopenBatchNorm{phase}{'Spatial' if problem.spatial else 'PerActivation'}"
