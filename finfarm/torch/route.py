"""A route: the launches and operator calls that answer one operator's calls on one shape of input.

Each routed operator has a builder, which takes a Route and the call's arguments. It computes nothing: it lists
steps, and returns their results, or None to leave such calls to PyTorch. Python or C++ then runs the steps.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finfarm.core import Role
from finfarm.core.plan import Plan
from finfarm.operations.epilogue import Epilogue
from finfarm.runtime import internals
from finfarm.runtime.kernel import Kernel, native_launcher
from finfarm.runtime.libraries import torch_type
from finfarm.torch import winners
from finfarm.torch.tensors import aten
from finfarm.torch.winners import Call, Choice


@dataclass(frozen=True)
class Slot:
    """The place of one of a route's values: an argument, a constant or a step's result."""

    index: int


Input = Slot | list[Slot]
Builder = Callable[..., Sequence[Any] | None]


class _Step(NamedTuple):
    action: Any  # a Kernel or an operator
    inputs: list[Input]
    keywords: list[str]  # the names of the last inputs
    outputs: dict[Any, Slot]  # by a kernel's names or an operator's positions


class Route:
    def __init__(
        self, arguments: Sequence[Any], layer: str, strict: bool, norms: bool, recording: bool
    ) -> None:
        """`arguments` must be distinct objects. While `recording`, no pass gets a kernel."""
        self.layer, self.strict, self.norms, self._recording = layer, strict, norms, recording
        self.device = next(each.device for each in arguments if isinstance(each, Tensor))
        self.choices: list[Choice] = []
        self._arguments = {
            id(each): Slot(i) for i, each in enumerate(arguments) if isinstance(each, Tensor | float)
        }
        self._values: list[Any] = [None] * len(arguments)
        self._steps: list[_Step] = []
        self._results: list[Input] = []

    # Building

    def choose(self, call: Call, part: str, *epilogues: Epilogue) -> Choice | None:
        """The kernel for a pass, or None if the pass is PyTorch's."""
        if self._recording:
            epilogues = epilogues[:1]
        self.choices.append(choice := winners.choose(call, part, self.device, *epilogues))
        return choice if choice and not self._recording else None

    def leave(self, call: Call, part: str, reason: str) -> None:
        self.choices.append(winners.left(call, part, reason))

    def call(self, op: Any, *args: Any, **keywords: Any) -> Any:
        """One of PyTorch's operators. `keywords` must be the arguments that come straight after `args`."""
        inputs = [self._input(each) for each in (*args, *keywords.values())]
        outputs = [self._slot() for _ in range(internals.result_count(op))]
        self._steps.append(_Step(op, inputs, list(keywords), dict(enumerate(outputs))))
        return outputs[0] if len(outputs) == 1 else outputs

    def launch(self, choice: Choice, ndim: int, given: Mapping[str, Any]) -> dict[str, Slot]:
        """A winner, on those of `given` that its problem takes. The caller's images have `ndim` axes.

        Problems have at least two spatial axes, and keep parameters in fp32, so steps that convert are added.
        """
        assert choice.problem
        tensors, scalars = choice.problem.tensors, choice.problem.scalars
        inputs = {t.name: given[t.name] for t in tensors if t.role is not Role.OUT}
        copied = [t for t in tensors if _needs_copy(inputs.get(t.name), torch_type(t.dtype), t.role)]
        copies = [self.empty(t.shape, torch_type(t.dtype)) for t in copied]
        self._copy(copies, [given[t.name] for t in copied])
        inputs |= {t.name: copy for t, copy in zip(copied, copies, strict=True)}
        images = [t.name for t in tensors if len(t.shape) > 3] * (4 - ndim)
        for name in filter(inputs.__contains__, images):
            inputs[name] = self.call(aten.unsqueeze.default, inputs[name], 2)

        arguments = inputs | {name: given.get(name, default) for name, default in scalars.items()}
        slots = [self._input(each) for each in arguments.values()]
        outputs = {t.name: self._slot() for t in tensors if t.role is Role.OUT}
        self._steps.append(_Step(choice.kernel(self.device), slots, list(arguments), dict(outputs)))

        for t in copied:
            if t.role is Role.INOUT:  # not by a foreach, which on a GPU marks what autograd saved as changed
                self.call(aten.copy_.default, given[t.name], inputs[t.name])
        for name in filter(outputs.__contains__, images):
            outputs[name] = self.call(aten.squeeze.dim, outputs[name], 2)
        return outputs

    def empty(self, shape: Sequence[int], dtype: torch.dtype, make: Any = aten.new_empty.default) -> Slot:
        slot: Slot = self.call(make, torch.empty(0, dtype=dtype, device=self.device), list(shape))
        return slot

    def from_fp32(self, slots: list[Slot], shape: Sequence[int], dtype: torch.dtype) -> list[Slot]:
        """These fp32 results, all of one shape, in the type that the caller expects."""
        if dtype == torch.float32:
            return slots
        self._copy(copies := [self.empty(shape, dtype) for _ in slots], slots)
        return copies

    def finish(self, results: Sequence[Any] | None) -> None:
        self._results = [self._input(each) for each in results or ()]
        self._arguments.clear()

    def _copy(self, targets: list[Any], sources: list[Any]) -> None:
        if targets:
            self.call(internals.FOREACH_COPY_, targets, sources)

    def _slot(self, constant: Any = None) -> Slot:
        self._values.append(constant)
        return Slot(len(self._values) - 1)

    def _input(self, value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], Slot | Tensor):
            return [self._input(each) for each in value]
        return value if isinstance(value, Slot) else self._arguments.get(id(value)) or self._slot(value)

    # Running

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        """The results, or none if the call is left to PyTorch."""
        if not self._results:
            return []
        values = [*arguments, *self._values[len(arguments) :]]

        def read(each: Input) -> Any:
            return values[each.index] if isinstance(each, Slot) else [values[slot.index] for slot in each]

        for action, inputs, keywords, outputs in self._steps:
            given, split = [read(each) for each in inputs], len(inputs) - len(keywords)
            found = action(*given[:split], **dict(zip(keywords, given[split:], strict=True)))
            for name, slot in outputs.items():
                values[slot.index] = found if isinstance(found, Tensor) else found[name]
        return [read(each) for each in self._results]

    def compiled(self, native: Any) -> Any:
        """router.h's Route, or None if one of the kernels can only be launched from Python."""

        def converted(each: Input) -> Any:
            slots = [each] if isinstance(each, Slot) else each
            return native.Input([slot.index for slot in slots], isinstance(each, list))

        calls = []
        for action, inputs, _, outputs in self._steps if self._results else ():
            wiring = [*map(converted, inputs)], min((slot.index for slot in outputs.values()), default=0)
            if not isinstance(action, Kernel):
                calls.append(native.Call(*internals.operator_name(action), *wiring))
            elif launcher := native_launcher(action):
                calls.append(launcher.call(*wiring))
            else:
                return None
        return native.Route(self._values, calls, [*map(converted, self._results)])


def _needs_copy(given: Any, dtype: torch.dtype, role: Role) -> bool:
    """A launcher copies an input that is out of order itself, but neither converts one nor copies one back."""
    if not isinstance(given, Tensor):
        return False
    in_place = given.is_contiguous() and given.data_ptr() % Plan.alignment == 0
    return given.dtype != dtype or (role is Role.INOUT and not in_place)
