"""Looking through an env's wrappers."""

from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper


def layers(env: gym.Env | VecEnv) -> list[Any]:
    """An env or a VecEnv and all that it wraps, outermost first."""
    if isinstance(env, gym.Wrapper):
        return [env, *layers(env.env)]
    # An adapter for another library's vector env wraps something that is no VecEnv.
    is_wrapper = isinstance(env, VecEnvWrapper) and isinstance(env.venv, VecEnv)
    return [env, *layers(env.venv)] if is_wrapper else [env]  # type: ignore[union-attr]


def is_time_limit(layer: object) -> bool:
    """By name, because importing rl_zoo3 replaces Gymnasium's class with a subclass."""
    return any(
        cls.__name__ == "TimeLimit" and cls.__module__.startswith("gymnasium") for cls in type(layer).__mro__
    )
