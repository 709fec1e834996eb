"""Noticing when captured code no longer matches the networks that it was made from."""

import inspect
import pickle
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch as th
from gymnasium import spaces
from torch import nn

_INTERNALS = frozenset(vars(nn.Module()))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
# Their forward passes depend on nothing but their attributes.
_KNOWN_PACKAGES = ("torch", "stable_baselines3", "sb3_contrib", "sb3_double_dueling", "builtins", "abc")
#: Comparing more than this before each update could cost more than capturing saves.
MAX_SETTINGS_BYTES = 1 << 16


def _is_known(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in _KNOWN_PACKAGES


def _dicts(module: nn.Module) -> list[dict[str, Any]]:
    parts = (vars(module), module._modules, module._parameters, module._buffers)
    return [part for part in parts if isinstance(part, dict) and part]


def tensors_of(nets: Sequence[nn.Module]) -> list[th.Tensor]:
    """Parameters, buffers and tensor attributes. The first is a parameter, so it is on the nets' device."""
    values = [
        value
        for net in nets
        for module in net.modules()
        for part in _dicts(module)
        for value in part.values()
    ]
    tensors = dict.fromkeys(value for value in values if isinstance(value, th.Tensor))
    return sorted(tensors, key=lambda tensor: not isinstance(tensor, nn.Parameter))


def _settings(module: nn.Module) -> dict[str, Any]:
    items = vars(module).items()
    return {name: value for name, value in items if name not in _INTERNALS and not th.is_tensor(value)}


def _places_read(module: nn.Module) -> Iterator[tuple[Mapping[str, Any], str]]:
    """Where a custom layer may find a setting: on itself, on its class, or in a global that it names."""
    yield from ((vars(module), name) for name in _settings(module))
    for cls in (cls for cls in type(module).__mro__ if not _is_known(cls)):
        for name, value in vars(cls).items():
            if inspect.isfunction(value) and name != "__init__":
                yield from ((value.__globals__, used) for used in value.__code__.co_names)
            elif not name.startswith(("__", "_abc")) and not inspect.isdatadescriptor(value):
                yield vars(cls), name


def _is_data(value: Any) -> bool:
    return not (inspect.isroutine(value) or inspect.ismodule(value) or isinstance(value, type | spaces.Space))


class Watch:
    """Remembers all that a capture bakes in: layers, their settings, hooks, and where the tensors live."""

    def __init__(self, nets: Sequence[nn.Module]) -> None:
        self._modules = [module for net in nets for module in net.modules()]
        self._custom = [
            module for module in self._modules if not _is_known(type(module)) or "forward" in vars(module)
        ]
        self._hooks = [getattr(module, name) for module in self._modules for name in _HOOKS] + _GLOBAL_HOOKS
        self._dicts = [part for module in self._modules for part in _dicts(module)]
        self._copies = [dict(part) for part in self._dicts]
        tensors = tensors_of(nets)
        self.tensors = [tensor for tensor in tensors if tensor.layout is th.strided]
        self._is_plain = len(self.tensors) == len(tensors) and not any(
            isinstance(module, th.jit.ScriptModule) for module in self._modules
        )
        # Holding the memory keeps its address from being reused, and a CUDA graph from reading freed memory.
        self._memory = [tensor.detach() for tensor in self.tensors]
        self._seen = self._look()
        self._places: list[tuple[Mapping[str, Any], str]] = []
        self._custom_settings = b""

    def _look(self) -> tuple[Any, ...]:
        tensor_hooks = [
            tensor._backward_hooks or tensor._post_accumulate_grad_hooks for tensor in self.tensors
        ]
        return (
            [(tensor.data_ptr(), tensor.requires_grad) for tensor in self.tensors],
            any(self._hooks) or any(tensor_hooks),
            th.get_num_threads(),
        )

    def start_capture(self) -> None:
        """From now on also watch what custom layers read, which can change in place.

        :raises RuntimeError: If the networks hold something that a capture would miss.
        """
        if self._seen[1]:
            raise RuntimeError("the network has hooks")
        if not self._is_plain:
            raise RuntimeError("the network holds a sparse tensor or TorchScript")
        places = [place for module in self._custom for place in _places_read(module)]
        places = [(owner, name) for owner, name in places if name in owner and _is_data(owner[name])]
        settings = _pickled(places)
        if not 0 < len(settings) <= MAX_SETTINGS_BYTES:
            raise RuntimeError("a custom layer reads an object that is large or cannot be pickled")
        self._places, self._custom_settings = places, settings

    def moved(self) -> bool:
        """A quick part of :meth:`changed`: whether the weights were put in other memory."""
        return self.tensors[0].data_ptr() != self._seen[0][0][0]

    def changed(self) -> bool:
        if self._places and _pickled(self._places) != self._custom_settings:
            return True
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
        layers = [(type(module), repr(_settings(module)), *module._modules) for module in self._modules]
        tensors = [(part.shape, part.stride(), part.dtype, part.requires_grad) for part in self.tensors]
        return *layers, *tensors


def _pickled(places: list[tuple[Mapping[str, Any], str]]) -> bytes:
    try:
        return pickle.dumps([owner[name] for owner, name in places])
    except Exception:  # pickling runs the objects' own code
        return b""
