"""Puts back what a call of the loss has changed."""

import contextlib
import copy
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


class State:
    """It learns of each module as that is called, and of other tensors from a Run."""

    def __init__(self) -> None:
        self.tensors: dict[int, tuple[Tensor, Tensor, Tensor | None]] = {}  # each leaf, with its data and its gradient
        self.memory: dict[int, tuple[Any, Any]] = {}  # each storage that was written to, with its bytes
        self.generators: dict[torch.Generator, Tensor] = {}
        self._modules: dict[int, tuple[nn.Module, dict[str, Any], dict[str, Any]]] = {}

    def keep(self, x: Tensor) -> None:
        if id(x) not in self.tensors and x.is_leaf:
            self.tensors[id(x)] = x, x.data, x.grad

    def _keep_modules(self, root: nn.Module, arguments: object) -> None:
        for module in root.modules() if id(root) not in self._modules else []:
            if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():  # type: ignore[misc]
                raise ValueError("gradops.verify: a lazy module has no weights yet. Call the loss once before")
            if id(module) not in self._modules:
                held = {name: copy.copy(x) for name, x in vars(module).items() if type(x) in (dict, list) and x}
                self._modules[id(module)] = module, dict(vars(module)), held

    def _restore(self) -> None:
        for module, attributes, held in self._modules.values():
            vars(module).clear()
            vars(module).update(attributes)
            for name, items in held.items():
                attributes[name].clear()
                attributes[name].update(items) if isinstance(items, dict) else attributes[name].extend(items)
        for storage, before in self.memory.values():
            if storage.nbytes() != before.nbytes():
                storage.resize_(before.nbytes())
            storage.copy_(before)
        for x, data, grad in self.tensors.values():
            if x.layout is torch.strided and not (x.dtype == data.dtype and x.is_set_to(data)):
                x.data = data
            if x.grad is not grad and (grad is None or grad.dtype == x.dtype):
                x.grad = grad
        for generator, state in self.generators.items():
            generator.set_state(state)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        numpy = sys.modules.get("numpy")
        states = random.getstate(), numpy and numpy.random.get_state()
        devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)  # type: ignore[no-untyped-call]
        torch.clear_autocast_cache()
        try:
            with torch.random.fork_rng(devices), nn.modules.module.register_module_forward_pre_hook(self._keep_modules):
                yield
        finally:
            torch.clear_autocast_cache()
            self._restore()
            random.setstate(states[0])
            if numpy:
                numpy.random.set_state(states[1])
