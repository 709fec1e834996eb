"""Noticing when captured code no longer matches the networks that it was made from."""

import pickle
from collections.abc import Hashable, Sequence
from typing import Any

import torch as th
from gymnasium import spaces
from torch import nn

_INTERNALS = frozenset(vars(nn.Module()))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
# Their forward passes depend on nothing but their attributes.
_KNOWN_PACKAGES = ("torch", "stable_baselines3", "sb3_contrib", "sb3_double_dueling")


def _settings(module: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _INTERNALS and not th.is_tensor(value)
    }


class Watch:
    """Remembers all that a capture bakes in: layers, their settings, hooks, and where the tensors live."""

    def __init__(self, nets: Sequence[nn.Module]) -> None:
        self._modules = [module for net in nets for module in net.modules()]
        self._custom = [
            module
            for module in self._modules
            if type(module).__module__.partition(".")[0] not in _KNOWN_PACKAGES or "forward" in vars(module)
        ]
        self._hooks = [getattr(module, name) for module in self._modules for name in _HOOKS] + _GLOBAL_HOOKS
        self._dicts = [vars(module) for module in self._modules]
        self._dicts += [
            part
            for module in self._modules
            for part in (module._modules, module._parameters, module._buffers)
            if part
        ]
        self._copies = [dict(part) for part in self._dicts]
        found = [value for part in self._dicts for value in part.values() if isinstance(value, th.Tensor)]
        #: Parameters, buffers and tensor attributes.
        self.tensors: list[th.Tensor] = list(dict.fromkeys(found))
        # Holding the memory keeps its address from being reused, and a CUDA graph from reading freed memory.
        self._memory = [tensor.detach() for tensor in self.tensors]
        self._seen = self._look()

    def _look(self) -> tuple[Any, ...]:
        return (
            [(tensor.data_ptr(), tensor.requires_grad) for tensor in self.tensors],
            self.has_hooks(),
            self._custom and self._custom_settings(),
            th.get_num_threads(),
        )

    def _custom_settings(self) -> bytes | None:
        """Custom layers may keep settings in lists and objects, which can change in place."""
        values = [value for module in self._custom for value in _settings(module).values()]
        try:
            return pickle.dumps(
                [value for value in values if not callable(value) and not isinstance(value, spaces.Space)]
            )
        except (pickle.PicklingError, TypeError, AttributeError):
            return None

    def has_hooks(self) -> bool:
        return any(self._hooks) or any(
            [tensor._backward_hooks or tensor._post_accumulate_grad_hooks for tensor in self.tensors]  # noqa: C419
        )

    def is_opaque(self) -> bool:
        """Whether a custom layer holds something whose changes cannot be seen."""
        return self._seen[2] is None

    def moved(self) -> bool:
        """A quick part of :meth:`changed`: whether the weights were put in other memory."""
        return self.tensors[0].data_ptr() != self._seen[0][0][0]

    def changed(self) -> bool:
        try:
            return self._dicts != self._copies or self._look() != self._seen
        except (RuntimeError, ValueError):  # a tensor or array was replaced, so == compared its elements
            return True

    def undo_assignments(self) -> None:
        """Put back the attributes that a trial run assigned."""
        for part, copy in zip(self._dicts, self._copies, strict=True):
            part.update(copy)

    def description(self) -> Hashable | None:
        """Equal for networks that compute the same function of their tensors. None if that is unknown."""
        if self._custom:
            return None
        layers = tuple((type(module), repr(_settings(module)), *module._modules) for module in self._modules)
        return layers, tuple(
            (tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad) for tensor in self.tensors
        )
