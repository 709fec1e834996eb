"""What a learner and its captures take for granted about some modules and their optimizer."""

import inspect
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch as th
from torch import nn

# Their forward passes depend on nothing but their attributes, and none of their code edits a network.
_KNOWN_PACKAGES = ("torch", "gymnasium", "ale_py", "stable_baselines3", "sb3_contrib", "sb3_double_dueling")
_CONTAINERS = (nn.Sequential, nn.ModuleDict, nn.ModuleList)
_ACTIVATIONS = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh)
_MODELESS = {nn.Linear, nn.Conv2d, nn.LayerNorm, nn.Flatten, nn.Identity, *_CONTAINERS, *_ACTIVATIONS}
_BOOKKEEPING = frozenset(vars(nn.Module()))
_IS_TRAINED = attrgetter("requires_grad")
_HOOKS, _LATE_HOOKS = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")


def is_known(code: object) -> bool:
    """Whether a class, a function or an object's class comes from a package whose ways are known."""
    return str(getattr(code, "__module__", None)).partition(".")[0] in _KNOWN_PACKAGES


def _settings(module: nn.Module) -> dict[str, Any]:
    items = vars(module).items()
    return {name: value for name, value in items if name not in _BOOKKEEPING and not th.is_tensor(value)}


def hooks(kind: type, *owners: object) -> list[dict[Any, Any]]:
    """The dicts in which torch keeps hooks on passes and steps: of these owners, and of all of their kind."""
    items = [item for owner in (*owners, inspect.getmodule(kind)) for item in vars(owner).items()]
    return [part for name, part in items if name.endswith("_hooks") and "state_dict" not in name]


class Snapshot:
    """SB3 lets any code edit a model's layers and optimizer, so one comparison tells whether it did.

    :param others: Further tensors whose memory must not move, as it does when sent to another process.
    """

    def __init__(
        self,
        roots: Sequence[nn.Module],
        optimizer: th.optim.Optimizer | None = None,
        others: Sequence[th.Tensor] = (),
    ) -> None:
        self.roots = roots
        self._modules = [module for root in roots for module in root.modules()]
        self._hooks = hooks(nn.Module, *self._modules)
        self._optimizer = optimizer
        self._optimizer_hooks = hooks(th.optim.Optimizer, optimizer) if optimizer else []
        # So that no id is reused.
        self._held = [dict(state) for state in optimizer.state.values()] if optimizer else []
        self._hookable: list[th.Tensor] = []
        self._dicts = [
            part
            for module in self._modules
            for part in (vars(module), *vars(module).values())
            if isinstance(part, dict) and (part or (part is module._modules and type(module) in _CONTAINERS))
        ]
        self._copies = [dict(part) for part in self._dicts]
        found = dict.fromkeys(value for part in self._dicts for value in part.values() if th.is_tensor(value))
        #: Parameters, buffers and tensor attributes. The first is a parameter, so it is on the nets' device.
        self.tensors = sorted(found, key=lambda tensor: not isinstance(tensor, nn.Parameter))
        self._dense = [tensor for tensor in self.tensors if tensor.layout is th.strided]
        # Holding the memory keeps its address from being reused, and a CUDA graph from reading freed memory.
        self._memory = [tensor.detach() for tensor in self._dense]
        self._fixed = [*self._dense, *others]
        self._seen = self._look()

    def _look(self) -> list[Any]:
        seen: list[Any] = [list(map(th.Tensor.data_ptr, self._fixed)), list(map(_IS_TRAINED, self._dense))]
        if (optimizer := self._optimizer) is not None:
            for group in optimizer.param_groups:
                seen.append(dict(group, lr=None, params=list(map(id, group["params"]))))
            seen.append([id(part) for state in optimizer.state.values() for part in state.values()])
            seen += ["step" in vars(optimizer), any(self._optimizer_hooks)]
        return [*seen, self._has_hooks(), th.get_num_threads()]

    def _has_hooks(self) -> bool:
        return any(self._hooks) or any(map(_HOOKS, self._hookable)) or any(map(_LATE_HOOKS, self._hookable))

    def moved(self) -> bool:
        """A quick part of :meth:`changed`: whether the weights were put in other memory."""
        return self._dense[0].data_ptr() != self._seen[0][0]

    def changed(self) -> bool:
        try:
            return self._dicts != self._copies or self._look() != self._seen
        except (RuntimeError, ValueError):  # a tensor or array was replaced, so == compared its elements
            return True

    def obstacle(self) -> str | None:
        """Why no capture could do all that the modules do. From now on hooks on tensors count too."""
        self._hookable = self._dense  # torch shows them only in private attributes
        self._seen = self._look()
        if self._has_hooks():
            return "the network has hooks"
        is_script = any(isinstance(module, th.jit.ScriptModule) for module in self._modules)
        if is_script or len(self._dense) < len(self.tensors):
            return "the network holds a sparse tensor or TorchScript"
        return None

    def custom_code(self) -> str | None:
        """The name of a module whose code is not known, and so may read state that a capture would fix."""
        for module in self._modules:
            # Some of torch's layers take a function. SB3's activation_fn only builds layers.
            called = filter(callable, (_settings(module) | {"activation_fn": None}).values())
            if not all(map(is_known, [type(module), module.forward, *called])):
                return type(module).__name__
        return None

    def has_modes(self) -> bool:
        """Whether a layer might act otherwise in training mode. Of the known packages, only torch's do."""
        kinds = [type(module) for module in self._modules if type(module).__module__.startswith("torch")]
        return self._has_hooks() or self.custom_code() is not None or not set(kinds) <= _MODELESS
