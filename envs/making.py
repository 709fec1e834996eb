"""Making any env from its id, with errors that say what to change."""

from difflib import get_close_matches
from importlib import import_module
from typing import Any

import gymnasium as gym


def register_third_party(env_id: str) -> None:
    """Register MinAtar's or Atari's envs if ``env_id`` names one: Gymnasium no longer loads plugins.

    :param env_id: Any env id.
    """
    if env_id in gym.registry:
        return
    try:
        if env_id.startswith("MinAtar/") and "MinAtar/Breakout-v1" not in gym.registry:
            import_module("minatar.gym").register_envs()
        elif env_id.startswith("ALE/") or "NoFrameskip-" in env_id:
            import_module("ale_py")
    except ImportError as error:
        package = "minatar" if env_id.startswith("MinAtar/") else '"sb3-double-dueling[atari]"'
        raise ValueError(f"Cannot make {env_id} ({error}). Install it with: pip install {package}") from error


def make_env(env_id: str, **kwargs: Any) -> gym.Env:
    """``gymnasium.make``, which also finds MinAtar and Atari, and suggests an id for a misspelt one.

    :param env_id: A registered id, or "module:id" to import the module that registers it.
    :param kwargs: Arguments of ``gymnasium.make`` and of the env.
    :raises ValueError: If the id is unknown, a package is missing, or the env refuses an argument.
    """
    register_third_party(env_id)
    try:
        return gym.make(env_id, **kwargs)
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv) as error:
        raise ValueError(_unknown_id(env_id)) from error
    except (gym.error.Error, ImportError, TypeError) as error:
        raise ValueError(f"Cannot make {env_id}: {error}") from error


def _unknown_id(env_id: str) -> str:
    known = {name.lower(): name for name in gym.registry}
    matches = get_close_matches(env_id.rpartition(":")[2].lower(), known, n=1)
    if matches:
        return f"Unknown env id {env_id!r}. Did you mean {known[matches[0]]!r}?"
    return f"Unknown env id {env_id!r}. If a module of yours registers it, write it as 'module:{env_id}'."
