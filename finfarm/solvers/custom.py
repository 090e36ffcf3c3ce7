"""The solver of a user's own kernel."""

from collections.abc import Iterable, Sequence, Sized
from hashlib import sha256
from math import prod
from types import CodeType

from finfarm.core import DType, RefusedError, Target
from finfarm.core.plan import Argument, Buffer, Build, Launch, Plan, Scalar, Setting
from finfarm.operations.custom.operation import CustomKernel, Value, snake_case, values
from finfarm.solvers.base import Params, Solver


class CustomSolver(Solver[CustomKernel]):
    """A kernel of your own."""

    def __init__(self, kind: type[CustomKernel]) -> None:
        self.kind = kind

    @property
    def name(self) -> str:
        return self.kind.__name__

    def why_not(self, problem: CustomKernel, target: Target) -> str | None:
        return None if any(True for _ in problem.space(target)) else "its space is empty"

    def space(self, problem: CustomKernel, target: Target) -> Iterable[Params]:
        return ({name: int(value) for name, value in params.items()} for params in problem.space(target))

    def plan(self, problem: CustomKernel, target: Target, params: Params) -> Plan:
        fields = {
            name.upper(): _macro(v) for name, v in values(problem).items() if name not in problem.arguments
        }
        macros = {**fields, **params, "FINFARM_REFERENCE": _reference_hash(problem)}
        build = Build(f"{snake_case(self.kind)}.hip", Build.of("", macros).defines, source=problem.source)
        block = _in_3d(problem.block(params))
        launch = Launch(
            build,
            problem.kernel or snake_case(self.kind),
            _in_3d(problem.grid(params)),
            prod(block),
            tuple(_argument(problem, name) for name in problem.arguments),
            problem.shared_bytes(params),
            block=block,
        )
        return Plan(
            (launch,),
            deterministic=problem.deterministic,
            error_gain=problem.error_gain,
            spreads_nan=problem.spreads_nan,
        )


def _macro(value: Value) -> int | str:
    return value.ctype if isinstance(value, DType) else f"{value!r}f" if isinstance(value, float) else value


def _argument(problem: CustomKernel, name: str) -> Argument:
    if any(tensor.name == name for tensor in problem.tensors):
        return Buffer(name)
    if name in problem.scalars:
        return Setting(name)
    match values(problem).get(name):
        case int(value):  # a driver copies the parameter's own size, so this serves int and size_t alike
            return Scalar("i64", int(value))
        case float(value):
            return Scalar("float", value)
    raise RefusedError(f"the argument {name} is not a tensor, a scalar, or an int or float field")


def _in_3d(sizes: Sequence[int]) -> tuple[int, int, int]:
    if not (isinstance(sizes, Sized) and 1 <= len(sizes) <= 3):
        raise RefusedError(f"a grid or a block is a list of 1 to 3 sizes, not {sizes!r}")
    x, y, z = (*map(int, sizes), 1, 1)[:3]
    return x, y, z


def _reference_hash(problem: CustomKernel) -> str:
    """Of what a verdict depends on besides the kernel, so that a change to it makes the rows stale."""
    tensors = [(t.name, t.dtype.value, [*map(int, t.shape)], t.role.value, t.order) for t in problem.tensors]
    methods = [_described(each.__code__) for each in (type(problem).reference, type(problem).sample)]
    return "0x" + sha256(repr((tensors, dict(problem.scalars), methods)).encode()).hexdigest()[:15]


def _described(code: CodeType) -> object:
    """Without line numbers and addresses, and with sets in order."""
    constants = [_described(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    constants = [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in constants]
    return code.co_code, code.co_names, constants
