"""A user's own kernel, and the operation that follows from its class."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields
from math import isfinite, log2
from typing import TYPE_CHECKING, Any, ClassVar, dataclass_transform, get_type_hints

import numpy as np

from finfarm.core import DType, Problem, RefusedError, Role, Target
from finfarm.core.errors import shown
from finfarm.core.operation import Operation, Shape
from finfarm.core.registry import register
from finfarm.core.request import Request
from finfarm.core.tensor import Array
from finfarm.operations.fields import Fields, check_sizes
from finfarm.operations.flags import Flags

if TYPE_CHECKING:
    from finfarm.operations.trials import Trials

Value = int | bool | float | DType


@dataclass_transform(frozen_default=True)
class CustomKernel(Problem):
    """Subclass this to tune a kernel of your own. The subclass is a frozen dataclass, and each instance a problem.

    Its fields may be int, bool, float or DType. The kernel sees each as a macro in upper case, unless it is one
    of the `arguments`, and each tuning parameter as a macro of the same name.
    """

    source: ClassVar[str]
    kernel: ClassVar[str | None] = None  # the function to launch; by default the class's name in snake case
    deterministic: ClassVar[bool] = True
    error_gain: ClassVar[float] = 1.0  # as a Plan's
    spreads_nan: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        for field in fields(dataclass(frozen=True)(cls)):  # type: ignore[arg-type]
            if hasattr(CustomKernel, field.name) or field.name == "source":
                raise RefusedError(
                    f"{cls.__name__}.{field.name} is a member of CustomKernel, so it cannot be a field: "
                    "rename it, or take its annotation away"
                )
        register(CustomOperation(cls))

    @property
    def key(self) -> str:
        return f"{snake_case(type(self))}-{'x'.join(map(_spelled, values(self).values()))}"

    @property
    def arguments(self) -> Sequence[str]:
        """The kernel's arguments, as names of tensors, scalars and fields."""
        return [*(tensor.name for tensor in self.tensors), *self.scalars]

    @abstractmethod
    def reference(self, *args: Any, **inputs: Any) -> Mapping[str, Array]:
        """The outputs by name, in NumPy. It gets the inputs, as float64, and the scalars, all by name."""

    @abstractmethod
    def space(self, target: Target) -> Iterable[dict[str, int]]:
        """The configurations to try, the default first."""

    @abstractmethod
    def grid(self, params: dict[str, int]) -> Sequence[int]:
        """The number of blocks, along up to three axes."""

    def block(self, params: dict[str, int]) -> Sequence[int]:
        """The number of threads in a block, along up to three axes."""
        return [params.get(f"block_size_{axis}", 1) for axis in "xyz"]

    def shared_bytes(self, params: dict[str, int]) -> int:
        """A block's dynamic shared memory."""
        return 0

    def sample(self, random: np.random.Generator) -> Mapping[str, Array]:
        """Random values for the inputs that must follow a rule, such as sorted offsets. The trials make the rest."""
        return {}

    def vendor(self, *args: Any, **inputs: Any) -> Mapping[str, Any]:
        """The outputs as PyTorch computes them from its tensors, to time as the baseline. Optional."""
        raise NotImplementedError


class CustomOperation(Operation[CustomKernel]):
    """Its command is the class's name in snake case, with a flag for each field."""

    def __init__(self, kind: type[CustomKernel]) -> None:
        self.kind, self.name = kind, snake_case(kind)
        self.commands = [self.name]
        self.key_pattern = re.compile(rf"{self.name}-[-+.\w]*")

    def parse(self, words: Sequence[str], call: str = "") -> list[Request]:
        flags = Flags({f"--{name.lower()}": name for name in _types(self.kind)}, {})
        return [Request(self._problem(flags.read(words[1:])))]

    def command(self, problem: CustomKernel) -> str:
        return " ".join(
            [self.name, *(f"--{name} {_spelled(value)}" for name, value in values(problem).items())]
        )

    def parse_key(self, key: str) -> CustomKernel:
        names, given = _types(self.kind), re.findall("[^x]+", key.partition("-")[2])
        if len(given) != len(names):
            raise RefusedError(
                f"a key of {self.name} has {len(names)} values, and {shown(key)} has {len(given)}"
            )
        return self._problem(dict(zip(names, given, strict=True)))

    def describe(self, problem: CustomKernel) -> str:
        return ", ".join(
            [self.name, *(f"{name} {str(value).lower()}" for name, value in values(problem).items())]
        )

    def reference(
        self, problem: CustomKernel, inputs: Mapping[str, Array], scalars: Mapping[str, float]
    ) -> Mapping[str, Array]:
        return problem.reference(**inputs, **scalars)

    def trials(self, problem: CustomKernel) -> "Trials[CustomKernel]":
        from finfarm.operations.custom.trials import CustomTrials

        return CustomTrials(problem)

    def family(self, problem: CustomKernel) -> str:
        return "-".join(
            [self.name, *(_spelled(v) for v in values(problem).values() if isinstance(v, bool | DType))]
        )

    def shape(self, problem: CustomKernel) -> Shape:
        sizes = [log2(max(value, 1)) for value in values(problem).values() if type(value) is int]
        return Shape(*(sizes + [0] * len(Shape._fields))[: len(Shape._fields)])

    def why_no_baseline(self, problem: CustomKernel) -> str | None:
        return super().why_no_baseline(problem) if self.kind.vendor is CustomKernel.vendor else None

    def vendor(self, problem: CustomKernel, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        inputs = {t.name: tensors[t.name] for t in problem.tensors if t.role is not Role.OUT}
        return problem.vendor(**inputs, **problem.scalars)

    def _problem(self, given: Mapping[str, str]) -> CustomKernel:
        required = {field.name for field in fields(self.kind) if field.default is MISSING}  # type: ignore[arg-type]
        text, types = Fields(given, "--"), _types(self.kind)
        parsed = {
            name: _parsed(text, name, kind) for name, kind in types.items() if name in {*required, *given}
        }
        return check_sizes(self.kind(**parsed))


def snake_case(kind: type) -> str:
    return re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", kind.__name__).lower()


def values(problem: CustomKernel) -> dict[str, Value]:
    """Its fields, each converted to its declared type, so that 8, 8.0 and np.int64(8) give one key."""
    return {name: kind(getattr(problem, name)) for name, kind in _types(type(problem)).items()}


def _types(kind: type) -> dict[str, type]:
    hints = get_type_hints(kind)
    types = {field.name: hints[field.name] for field in fields(kind)}
    for name, its_type in types.items():
        if its_type not in (int, bool, float, DType):
            raise RefusedError(f"{kind.__name__}.{name} must be an int, a bool, a float or a DType")
    return types


def _spelled(value: Value) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def _parsed(text: Fields, name: str, kind: type) -> Value:
    if kind is DType:
        return DType(text.choice(name, tuple(DType)))
    if kind is not float:
        return text.switch(name) if kind is bool else text.number(name)
    with suppress(ValueError):
        if isfinite(number := float(str(text.get(name)))):
            return number
    raise RefusedError(f"--{name} must be a finite number, not {shown(text.get(name))}")
