"""Solvers and their parameters in MIOpen's terms."""

from typing import Any
from zlib import crc32

from finfarm.core import Problem
from finfarm.core.registry import operation_of
from finfarm.solvers import Params, Solver

_FIRST_ID = 10_000  # above MIOpen's own, so that both fit in one Tuna database


def solver_id(name: str) -> int:
    """A 31-bit number that depends on the name alone."""
    return _FIRST_ID + crc32(name.encode()) % (2**31 - _FIRST_ID)


def params_text(params: Params) -> str:
    """The values in the order of their names. With the names, they could pass Tuna's 128 characters."""
    return ",".join(str(int(params[name])) for name in sorted(params))


def algorithm(solver: Solver[Any], problem: Problem) -> str:
    return operation_of(problem).algorithm(problem, solver.algorithm)
