"""Solvers and their parameters in MIOpen's terms."""

from collections.abc import Iterable
from typing import Any
from zlib import crc32

from finfarm.core import Problem
from finfarm.core.registry import operation_of
from finfarm.solvers import Params, Solver

# Tuna commits once for each number up to the largest id, and renames a solver whose id is used again. So ids are
# small, and above MIOpen's own. They are Tuna's primary keys: only ever append to this list.
_FIRST_ID = 301
_BUILT_IN = (
    *("ConvDirect", "ConvRegisterTiled", "ConvImplicitGemm", "ConvPatchGemm", "ConvWinograd", "ConvStem"),
    *("ConvFewChannels", "ConvThinPointwise", "ConvDepthwise", "ConvDepthwiseToeplitz", "ConvSmallGroups"),
    *("ConvHopperData", "ConvHopperWeights", "BatchNormBlock", "BatchNormCluster", "BatchNormTeam"),
    *("BatchNormSplit", "BatchNormInference", "ConvHopperSplitK"),
    *("ConvDirectDynamic", "ConvRegisterTiledDynamic", "ConvImplicitGemmDynamic"),
    *("ConvHopperDataDynamic", "ConvHopperWeightsDynamic"),
    *("ConvDepthwiseDynamic", "BatchNormBlockDynamic", "BatchNormClusterDynamic", "BatchNormTeamDynamic"),
    *("BatchNormSplitDynamic", "BatchNormInferenceDynamic"),
    "ConvFewPixels",
)
PLUG_IN_IDS = range(500, 1000)


def solver_id(name: str) -> int:
    """A number that depends on the name alone. Two plug-ins may get the same one."""
    if name in _BUILT_IN:
        return _FIRST_ID + _BUILT_IN.index(name)
    return PLUG_IN_IDS[crc32(name.encode()) % len(PLUG_IN_IDS)]


def solver_ids(names: Iterable[str]) -> dict[str, int]:
    """Distinct ids. Of solvers that share a `solver_id`, the first by name keeps it and the rest take the next free."""
    wanted = {name: solver_id(name) for name in sorted(names)}
    owners = {number: name for name, number in reversed(wanted.items())}
    for name, number in wanted.items():
        while owners.setdefault(number, name) != name:
            number += 1
    return {name: number for number, name in owners.items()}


def params_text(params: Params) -> str:
    """The values in the order of their names. With the names, they could pass Tuna's 128 characters."""
    return ",".join(str(int(params[name])) for name in sorted(params))


def algorithm(solver: Solver[Any], problem: Problem) -> str:
    return operation_of(problem).algorithm(problem, solver.algorithm)
