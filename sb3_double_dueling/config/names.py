"""Look up what users name in text (classes, modules, envs, arguments), with a suggestion for a typo."""

import importlib
import inspect
import pkgutil
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from sb3_double_dueling.common.suggestions import did_you_mean
from sb3_double_dueling.envs import register_third_party

# The short names that rl_zoo3's files use, and ours.
_SHORT_NAMES = {
    "nn": "torch.nn",
    "th": "torch",
    "optim": "torch.optim",
    "SmallCNN": "sb3_double_dueling.extractors.SmallCNN",
    "NatureCNN": "stable_baselines3.common.torch_layers.NatureCNN",
    "FlattenExtractor": "stable_baselines3.common.torch_layers.FlattenExtractor",
    "CombinedExtractor": "stable_baselines3.common.torch_layers.CombinedExtractor",
    "RMSpropTFLike": "stable_baselines3.common.sb2_compat.rmsprop_tf_like.RMSpropTFLike",
    "HerReplayBuffer": "stable_baselines3.HerReplayBuffer",
    "ConstantSchedule": "stable_baselines3.common.utils.ConstantSchedule",
    "LinearSchedule": "stable_baselines3.common.utils.LinearSchedule",
    "ExponentialSchedule": "sb3_double_dueling.schedules.ExponentialSchedule",
}


def parameters(cls: type) -> dict[str, inspect.Parameter]:
    """The constructor's named parameters, and its parents' for as long as it passes ``**kwargs`` on."""
    found: dict[str, inspect.Parameter] = {}
    for parent in cls.__mro__[:-1]:
        if "__init__" not in vars(parent):
            continue
        _self, *own = inspect.signature(vars(parent)["__init__"]).parameters.values()
        found = {p.name: p for p in own if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)} | found
        if not any(p.kind is p.VAR_KEYWORD for p in own):
            break
    return found


def import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except (ImportError, TypeError) as error:
        raise ValueError(f"Cannot import {name!r}: {error}. Give a module name, such as my_envs.") from error


def import_object(name: str) -> Any:
    """The object at a dotted path such as ``nn.Tanh`` or ``my_package.wrappers.Clip``."""
    first, dot, rest = name.partition(".")
    path = _SHORT_NAMES.get(first, first) + dot + rest
    parent, _, last = path.rpartition(".")
    if not parent:
        hint = did_you_mean(name, _SHORT_NAMES) or " Give its full path, such as torch.nn.Tanh."
        raise ValueError(f"Unknown name {name!r}.{hint}")
    try:
        owner = pkgutil.resolve_name(parent)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"Cannot import {name!r}: {error}.") from error
    if not hasattr(owner, last):
        raise ValueError(f"{parent} has no {last!r}.{did_you_mean(last, dir(owner))}")
    return getattr(owner, last)


def find_env_spec(env_id: str) -> EnvSpec:
    """The spec of ``Env-v0`` or ``module:Env-v0``."""
    module, _, env_id = env_id.rpartition(":")
    if module:
        import_module(module)
    register_third_party(env_id)
    if env_id not in gym.registry:
        hint = did_you_mean(env_id, gym.registry)
        raise ValueError(
            f"Unknown env id {env_id!r}.{hint} If a module registers it, name that with --import."
        )
    return gym.registry[env_id]
