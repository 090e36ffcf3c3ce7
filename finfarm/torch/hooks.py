"""Marks a model as applied, with hooks that tell the router which of its layers a thread is running."""

import threading
from typing import Any

import torch
from torch import nn

from finfarm.torch import coverage, layers, router
from finfarm.torch.coverage import ledger
from finfarm.torch.router import Scope

_ATTRIBUTE = "_finfarm_hooks"
_ROUTED = ("Conv", "BatchNorm", "GroupNorm", "InstanceNorm")  # in the names of PyTorch's layers to hook


class _Thread(threading.local):
    def __init__(self) -> None:
        self.running: list[_Hooks] = []  # the outermost first


_thread = _Thread()


class _Hooks:
    """Those of one module. They are copied and pickled with it."""

    def __init__(self, module: nn.Module, scope: Scope, is_root: bool) -> None:
        self._scope, self._is_root = scope, is_root
        self._routing: router.Routing | None = None
        self._number = 0
        self._reviewed = -1  # how many routes there were at the last review
        self._handles = (
            module.register_forward_pre_hook(self.enter),
            module.register_forward_hook(self.leave, always_call=True),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_routing": None}

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def enter(self, *_: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        if (routing := router.routing()) is not self._routing:
            routing.catch_pytorchs_operators()
            self._number, self._routing = routing.number(self._scope), routing
        running = _thread.running
        if self in running:  # PyTorch calls no hook after a KeyboardInterrupt
            del running[running.index(self) :]
        running.append(self)
        routing.enter(self._number)

    def leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or self not in (running := _thread.running):
            return
        del running[running.index(self) :]
        routing = router.routing()
        routing.enter(running[-1]._number if running else 0)
        if (
            not running
            and self._reviewed != len(ledger.routes)
            and routing.recording is None
            and output is not None
        ):
            self._review()

    def _review(self) -> None:
        """After a forward pass that met new shapes. A part of a model says little about the coverage of the whole."""
        if self._scope.strict or not ledger.warned:
            found = ledger.coverage()
            if found.missed or self._is_root:
                coverage.complain_once(coverage.complaint(found), self._scope.strict)
        self._reviewed = len(ledger.routes)


def add(model: nn.Module, norms: bool, strict: bool) -> list[nn.Module]:
    """Gives the modules that were changed: all that lacked hooks and may call a routed operator themselves."""
    classes = layers.CONVOLUTIONS | layers.BATCH_NORMS if norms else layers.CONVOLUTIONS
    changed = []
    for name, module in model.named_modules():
        kind = type(module)
        is_unrelated = kind.__module__.startswith("torch.") and not any(
            word in kind.__name__ for word in _ROUTED
        )
        if (
            _ATTRIBUTE in vars(module)
            or isinstance(module, torch.jit.ScriptModule)
            or (name and is_unrelated)
        ):
            continue
        scope = Scope(name or kind.__name__, norms, strict)
        vars(module)[_ATTRIBUTE] = _Hooks(module, scope, is_root=not name)
        if kind in classes:
            module.__class__ = classes[kind]
        changed.append(module)
    return changed


def remove(module: nn.Module) -> None:
    """From this module alone."""
    if hooks := vars(module).pop(_ATTRIBUTE, None):
        hooks.remove()
    originals = {ours: theirs for theirs, ours in (layers.CONVOLUTIONS | layers.BATCH_NORMS).items()}
    if type(module) in originals:
        module.__class__ = originals[type(module)]
