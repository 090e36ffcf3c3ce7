"""Catches operators in PyTorch's dispatcher, below autograd, and answers their calls by routes.

So it does not matter how a model reaches a convolution, and all that PyTorch does before it calls a
kernel (autocast, gradients, transforms, tensor subclasses) works as before. A call outside any scope goes straight
on to PyTorch's kernel. The backward pass of a call has the call's scope.
"""

import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from finfarm.core.plan import Plan
from finfarm.runtime import internals, native
from finfarm.torch import conv, coverage, norm, winners
from finfarm.torch.coverage import Coverage, Tally, ledger
from finfarm.torch.route import Builder, Route

MAX_ROUTES = 1 << 16  # then all are forgotten, or a model whose shapes never repeat would fill the memory
MARKS = 1 << 17  # a backward pass is routed if its thread has made fewer autograd nodes than this since

Resolve = Callable[[int, list[Any]], Any]


@dataclass(frozen=True)
class Scope:
    """The layer that makes a call, and how its model was applied."""

    layer: str = ""
    norms: bool = True
    strict: bool = False


class _Thread(threading.local):
    scope = 0
    in_route = False


class PythonRouter:
    """router.h's Router, for the CPU and for machines with no C++ compiler."""

    def __init__(self) -> None:
        self._libraries: list[torch.library.Library] = []
        self._routes: dict[object, Any] = {}
        self._marks: dict[int, tuple[int, int]] = {}
        self._thread = _Thread()

    def install(self, name: str, key: str, resolve: Resolve, default_scope: int) -> None:
        original: Any = torch.library.get_kernel(name, key)
        space, _, short_name = name.partition("::")

        def kernel(keys: Any, *arguments: Any) -> Any:
            thread = self._thread
            scope = not thread.in_route and (thread.scope or default_scope or self._scope_of_running_node())
            if not scope:
                return original.call_boxed(keys, *arguments)
            if not default_scope:
                self._mark_newest_node(scope, arguments)
            thread.in_route = True
            try:
                found = self._route(resolve, scope, arguments)(arguments)
                if not found:
                    return original.call_boxed(keys, *arguments)
                return found[0] if len(found) == 1 else tuple(found)
            finally:
                thread.in_route = False

        library: Any = torch.library.Library(space, "IMPL")  # type: ignore[no-untyped-call]
        self._libraries.append(library)
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns that a kernel is overridden
            library.impl(short_name, kernel, key, with_keyset=True, allow_override=True)

    def enter(self, scope: int) -> None:
        self._thread.scope = scope

    def forget(self) -> None:
        self._routes.clear()

    def close(self) -> None:
        while self._libraries:
            internals.unregister(self._libraries.pop())

    def _route(self, resolve: Resolve, scope: int, arguments: Sequence[Any]) -> Any:
        signature = (resolve, scope, winners.must_repeat(), conv.allows_tf32(), *map(_signature, arguments))
        if (route := self._routes.get(signature)) is None:
            route = self._routes[signature] = resolve(scope, list(arguments))
        return route

    def _mark_newest_node(self, scope: int, arguments: Sequence[Any]) -> None:
        if torch.is_grad_enabled() and any(
            isinstance(each, Tensor) and each.requires_grad for each in arguments
        ):
            number = internals.newest_node_number()
            self._marks[number % MARKS] = number, scope

    def _scope_of_running_node(self) -> int:
        number = internals.running_node_number()
        marked, scope = self._marks.get((number or 0) % MARKS, (-1, 0))
        return scope if marked == number else 0


def _signature(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % Plan.alignment == 0
    return tuple(value) if isinstance(value, list) else None if isinstance(value, float) else value


def _record(commands: list[str], route: Route, arguments: Sequence[Any]) -> list[Any]:
    commands.extend(choice.what for choice in route.choices if choice.problem)
    return []


class _Counted:
    """A route that Python runs."""

    def __init__(self, route: Route) -> None:
        self._route, self._calls = route, 0

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        self._calls += 1
        return self._route(arguments)

    def take_count(self) -> int:
        calls, self._calls = self._calls, 0
        return calls


class Routing:
    """The process's router, and the making of its routes."""

    def __init__(self, module: Any, keys: Sequence[str]) -> None:
        """`module` is the native one, or None. `keys` are the dispatcher's names of the devices."""
        self._native, self._keys = module, keys
        self._router = module.Router() if module else PythonRouter()
        self._scopes = [Scope(), Scope()]  # 0 is no scope, and 1 is that of calls outside any layer
        self._numbers: dict[Scope, int] = {}
        self._catching = False
        self._lock = threading.Lock()
        self.enter: Callable[[int], None] = self._router.enter
        self.recording: list[str] | None = None  # while set, it gets the problems, and PyTorch runs them
        self.on_miss: Callable[[list[str]], None] = lambda commands: None
        self._install(conv.COMPILED | norm.COMPILED, keys, 1)

    def catch_pytorchs_operators(self, everywhere: Scope | None = None) -> None:
        """`everywhere` is the scope of calls that no applied layer makes, on the machine's first kind of device."""
        with self._lock:
            if not self._catching:
                self._catching, scope = True, self._number(everywhere) if everywhere else 0
                for key in self._keys:
                    builders = conv.ATEN | norm.ATEN | (norm.VENDORS if key == "CUDA" else {})
                    self._install(builders, [key], scope if key == self._keys[0] else 0)

    def number(self, scope: Scope) -> int:
        with self._lock:
            return self._number(scope)

    def forget(self) -> None:
        self._router.forget()
        ledger.forget_routes()

    def close(self) -> None:
        self._router.close()
        self.forget()

    def _number(self, scope: Scope) -> int:
        if scope not in self._numbers:
            self._numbers[scope] = len(self._scopes)
            self._scopes.append(scope)
        return self._numbers[scope]

    def _install(self, builders: dict[str, Builder], keys: Sequence[str], default_scope: int) -> None:
        for key in keys:
            for name, builder in builders.items():
                self._router.install(name, key, partial(self._resolve, builder), default_scope)

    def _resolve(self, builder: Builder, number: int, arguments: list[Any]) -> Any:
        if len(ledger.routes) >= MAX_ROUTES:
            self.forget()
        scope, commands = self._scopes[number], self.recording
        arguments = [each.detach() if isinstance(each, Tensor) else each for each in arguments]
        route = Route(arguments, scope.layer, scope.strict, scope.norms, commands is not None)
        on_one_device = all(each.device == route.device for each in arguments if isinstance(each, Tensor))
        route.finish(builder(route, *arguments) if on_one_device else None)
        if commands is not None:
            return self._in_python(partial(_record, commands, route))

        rows = [choice.row(route.layer) for choice in route.choices]
        if text := coverage.miss(rows):
            self.on_miss(Coverage(rows).missed)
            if route.strict or not self._is_reviewed_later(scope):
                coverage.complain_once(text, route.strict)
        compiled = self._native and route.compiled(self._native)
        counted = compiled or _Counted(route)
        ledger.routes.append(Tally(rows, counted.take_count))
        return compiled or self._in_python(counted)

    def _in_python(self, run: Callable[[Sequence[Any]], list[Any]]) -> Any:
        return self._native.Route(run) if self._native else run

    @staticmethod
    def _is_reviewed_later(scope: Scope) -> bool:
        """An applied model's forward pass gets one warning, at its end, when its whole coverage is known."""
        return scope != Scope() and internals.running_node_number() is None


@cache
def routing() -> Routing:
    """A GPU's calls are worth building the C++ module for. Counting the GPUs does not start their driver."""
    return Routing(native.module(), ["CUDA", "CPU"]) if torch.cuda.device_count() else Routing(None, ["CPU"])


def use(source: winners.Source) -> None:
    """Serve this source's winners first, from the next call on."""
    winners.add(source)
    if ledger.routes:
        routing().forget()
    ledger.warned = False
