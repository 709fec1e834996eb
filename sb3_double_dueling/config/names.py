"""Look up the classes and arguments that users name in text, with a suggestion for a typo."""

import inspect
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sb3_double_dueling.common.suggestions import did_you_mean
from sb3_double_dueling.envs.making import import_env_module

_SB3 = "stable_baselines3.common"
# The short names that rl_zoo3's files use, and ours.
_SHORT_NAMES = {
    "nn": "torch.nn",
    "th": "torch",
    "optim": "torch.optim",
    "SmallCNN": "sb3_double_dueling.extractors.SmallCNN",
    **{n: f"{_SB3}.torch_layers.{n}" for n in ("NatureCNN", "FlattenExtractor", "CombinedExtractor")},
    **{name: f"{_SB3}.utils.{name}" for name in ("ConstantSchedule", "LinearSchedule")},
    "RMSpropTFLike": f"{_SB3}.sb2_compat.rmsprop_tf_like.RMSpropTFLike",
    "HerReplayBuffer": "stable_baselines3.HerReplayBuffer",
    "ExponentialSchedule": "sb3_double_dueling.schedules.ExponentialSchedule",
}


def parameters(target: Callable) -> dict[str, inspect.Parameter]:
    """A function's named parameters, or a class's and, while it passes ``**kwargs`` on, its parents'."""
    found: dict[str, inspect.Parameter] = {}
    for each in target.__mro__[:-1] if isinstance(target, type) else [target]:
        with suppress(KeyError, ValueError):  # no constructor of its own, or one written in C
            own = inspect.signature(vars(each)["__init__"] if isinstance(each, type) else each).parameters
            found = {name: p for name, p in own.items() if name != "self" and str(p)[0] != "*"} | found
            if not any(p.kind is p.VAR_KEYWORD for p in own.values()):
                break
    return found


def import_object(name: str) -> Any:
    """The object at a dotted path such as ``nn.Tanh`` or ``my_package.wrappers.Clip``."""
    first, dot, rest = name.partition(".")
    parent, _, last = (_SHORT_NAMES.get(first, first) + dot + rest).rpartition(".")
    if not parent:
        hint = did_you_mean(name, _SHORT_NAMES) or " Give its full path, such as torch.nn.Tanh."
        raise ValueError(f"Unknown name {name!r}.{hint}")
    try:
        owner = pkgutil.resolve_name(parent)
    except (ImportError, AttributeError, ValueError) as error:
        import_env_module(parent)  # raises what stopped the import, which resolve_name may have passed over
        raise ValueError(f"Cannot import {name!r}: {error}.") from error
    if not hasattr(owner, last):
        raise ValueError(f"{parent} has no {last!r}.{did_you_mean(last, dir(owner))}")
    return getattr(owner, last)
