"""Write a config as a hyperparameter file that our commands and rl_zoo3 read."""

import keyword
import math
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
import yaml
from stable_baselines3.common.utils import ConstantSchedule, LinearSchedule

from sb3_double_dueling.config import Config
from sb3_double_dueling.config.config import policy_kind
from sb3_double_dueling.config.describe import describe
from sb3_double_dueling.config.hyperparams import (
    CLASS_KEYS,
    RUN_KEYS,
    argument,
    as_list,
    constructors,
    keyword_arguments,
)
from sb3_double_dueling.config.names import import_object
from sb3_double_dueling.envs.adapting import AdaptedActions, adapted
from sb3_double_dueling.envs.making import find_spec
from sb3_double_dueling.experiments.folder import write_text
from sb3_double_dueling.schedules import ExponentialSchedule


class _Unwritable(Exception):
    """No text stands for this value, as for a lambda or a table."""


def write_settings(path: Path, config: Config, comment: str) -> list[str]:
    """Return the names of the settings that a file cannot hold. It lacks them, and says so."""
    entry, missing = {}, []
    for key, value in _for_zoo(config).items():
        if key.endswith("_kwargs") or key == "normalize":
            value = keyword_arguments(key, value) if key in RUN_KEYS else argument(key, value)
            lost = [name for name, item in value.items() if not _is_writable(item)]
            missing += [f"{key}.{name}" for name in lost]
            value = {name: item for name, item in value.items() if name not in lost}
        try:
            entry[key] = _data(key, value)
        except _Unwritable:
            missing.append(key)
    lines = [comment, *([f"YAML cannot hold these, so pass them again: {missing}"] if missing else [])]
    env = find_spec(config.env).id if isinstance(config.env, str) else "default"
    text = yaml.safe_dump({"algo": config.algo, env: entry}, sort_keys=False, width=math.inf)
    write_text(path, "".join(f"# {line}\n" for line in lines) + text)
    return missing


def _for_zoo(config: Config) -> dict[str, Any]:
    """With what our commands work out for themselves, and rl_zoo3 must be told."""
    entry = {key: value for key, value in config.hyperparams.items() if key != "device"}
    with closing(config.make_env(0, n_envs=1)) as env:
        wrappers = constructors("env_wrapper", entry.get("env_wrapper"))
        if isinstance(env.action_space, AdaptedActions) and (adapted, {}) not in wrappers:
            entry["env_wrapper"] = [*as_list(entry.get("env_wrapper")), adapted]
        return {"policy": f"{policy_kind(env.observation_space)}Policy"} | entry


def _data(key: str, value: Any) -> Any:
    if key in CLASS_KEYS:
        found = constructors(key, value)
        return [{_path(cls): _data("", kwargs)} if kwargs else _path(cls) for cls, kwargs in found]
    if key == "policy" and isinstance(value, type):
        return _path(value)
    code, data = _code(value), describe(value)
    # YAML has no classes or tuples. rl_zoo3 turns only train_freq's list back into one.
    return data if data == value or key == "train_freq" else code


def _is_writable(value: object) -> bool:
    with suppress(_Unwritable):
        return bool(_code(value))
    return False


def _code(value: object) -> str:
    """Text that ``parsing.evaluate`` reads, in the names that rl_zoo3 knows where it has any."""
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and key.isidentifier() and not keyword.iskeyword(key) for key in value):
            return f"dict({', '.join(f'{key}={_code(item)}' for key, item in value.items())})"
        return "{" + ", ".join(f"{_code(key)}: {_code(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_code, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_code, value))}{',' * (len(value) == 1)})"
    if isinstance(value, type):
        with suppress(ValueError):
            if import_object(value.__name__) is value:
                return value.__name__
        for name, module in {"nn": th.nn, "th.optim": th.optim}.items():
            if vars(module).get(own := value.__name__) is value:  # torch hides modules like optim.adamw
                return f"{name}.{own}"
        return f"th{path[5:]}" if (path := _path(value)).startswith("torch.") else path
    if type(value) in (ConstantSchedule, LinearSchedule, ExponentialSchedule):
        return describe(value)
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, np.generic):
        return repr(describe(value))
    raise _Unwritable


def _path(target: Callable) -> str:
    """Where another process can import a class or a function."""
    with suppress(ValueError):
        if not (path := describe(target)).startswith("__main__.") and import_object(path) is target:
            return path
    raise _Unwritable
