"""A new model from a preset, as ``train`` builds it."""

import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_double_dueling.config.config import Config
from sb3_double_dueling.config.hyperparams import merged
from sb3_double_dueling.config.names import import_object, parameters
from sb3_double_dueling.config.recipe import paced
from sb3_double_dueling.config.sources import find_entry
from sb3_double_dueling.envs.making import find_spec
from sb3_double_dueling.presets import ALGOS, RECIPE
from sb3_double_dueling.sb3.checks import adapted_env, monitored

Env = str | gym.Env | VecEnv | Callable[..., gym.Env]
Preset = str | os.PathLike | Mapping[str, Any] | None
_TOO_LATE = ("env_kwargs", "env_wrapper", "monitor_kwargs")


def from_preset(cls: type, env: Env, preset: Preset, seed: int | None, overrides: dict[str, Any]) -> Any:
    """See ``DoubleDuelingDQN.from_preset``."""
    algo = next(name for name, path in ALGOS.items() if issubclass(cls, import_object(path)))
    own = parameters(cls).keys() - parameters(import_object(ALGOS[algo])).keys()  # a subclass's arguments
    extra = {key: overrides.pop(key) for key in own & overrides.keys()}
    spec = find_spec(env) if isinstance(env, str) else env.spec if isinstance(env, gym.Env) else None
    made = None if isinstance(env, str) or callable(env) else _as_vec_env(env)
    maker: Any = (lambda: env) if made else env  # the Config is never asked to make an env that was given
    # An object may be wrapped in any way, so its id's entry need not fit it.
    entry, meant_for, source = find_entry(RECIPE if made and preset is None else preset, spec, algo)
    if meant_for not in (None, algo):
        raise ValueError(f"These settings ({source}) are for {ALGOS[meant_for]}. Call its from_preset.")
    entry = _for_object(merged({}, entry), made, overrides) if made else merged({}, entry)
    config = Config(maker, algo, source=source).updated(merged(entry, overrides))
    if config.hyperparams.get("callback"):
        warnings.warn("from_preset builds no callback. Pass it to learn().", stacklevel=3)
    venv = config.wrap_vec_env(made) if made else config.make_env(seed)
    model = config.make_model(venv, seed, cls, **extra)
    if overrides.get("verbose") != 0:
        print(f"Settings: {config.origin}")
    return model


def _as_vec_env(env: gym.Env | VecEnv) -> VecEnv:
    env = adapted_env(env)
    return env if isinstance(env, VecEnv) else DummyVecEnv([partial(monitored, env)])


def _for_object(entry: dict[str, Any], env: VecEnv, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The entry for an env that is made already."""
    for key, value in overrides.items():
        if key.partition(".")[0] in _TOO_LATE or (key == "n_envs" and value != env.num_envs):
            raise ValueError(
                f"{key} cannot change an env that already exists. Pass its id, or a function that builds it."
            )
    entry = {key: value for key, value in entry.items() if key not in _TOO_LATE}
    return entry | ({"n_envs": env.num_envs} if entry.get("recipe") else paced(entry, env.num_envs))
