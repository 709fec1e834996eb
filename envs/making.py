"""From an id to a spec or an env, with errors that say what to change."""

import inspect
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches
from importlib import import_module
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, load_env_creator, parse_env_id

_INSTALL_ATARI = 'pip install "sb3-double-dueling[atari]"'


def find_spec(env_id: str) -> EnvSpec:
    """The spec that ``gymnasium.make`` would use, also for MinAtar and Atari.

    :param env_id: A registered id, or "module:id" to import the module that registers it.
        An id without a version means the latest.
    :raises ValueError: If the id or the module is unknown, or a package is missing.
    """
    module, _, name = env_id.rpartition(":")
    if module:
        import_env_module(module)
    register_third_party(name)
    if (spec := _registered(name)) is not None:
        return spec
    hint = _suggestion(name, gym.registry)
    if not hint:
        hint = f" If a module of yours registers it, write it as 'module:{name}', or name that with --import."
    if name.endswith(("-v0", "-v4")) and "ALE/Pong-v5" not in gym.registry:
        hint += f" Atari games need: {_INSTALL_ATARI}"
    raise ValueError(f"Unknown env id {env_id!r}.{hint}")


def make_env(env_id: str | EnvSpec, /, *, render_if_possible: bool = False, **kwargs: Any) -> gym.Env:
    """``gymnasium.make``, with the ids of :func:`find_spec`. An error in the env's own code passes unchanged.

    :param env_id: An id or a spec.
    :param render_if_possible: Pass ``render_mode="rgb_array"`` if the env takes it, as SB3 does.
    :param kwargs: Arguments of ``gymnasium.make`` and of the env.
    :raises ValueError: If the id is unknown, a package is missing, or the env refuses an argument.
    """
    spec = find_spec(env_id) if isinstance(env_id, str) else env_id
    if render_if_possible and "render_mode" not in kwargs:
        # Envs refuse a mode in many ways. Any other fault comes up again below.
        with suppress(Exception), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not in the possible render_modes")
            return gym.make(spec, render_mode="rgb_array", **kwargs)
    try:
        return gym.make(spec, **kwargs)
    except (gym.error.Error, ImportError) as error:
        raise ValueError(f"Cannot make {spec.id}: {error}") from error
    except TypeError as error:
        if (refusal := _refused_arguments(spec, kwargs, error)) is None:
            raise
        raise ValueError(f"Cannot make {spec.id}: {refusal}") from None


def import_env_module(module: str) -> None:
    """Import a module that registers envs. An error in its own code passes unchanged.

    :raises ValueError: If there is no such module.
    """
    if not all(part.isidentifier() for part in module.replace("-", "_").split(".")):
        raise ValueError(f"Cannot import {module!r}: give a module's name, such as my_package.envs.")
    try:
        import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ValueError(f"Cannot import {module!r}: {error}.") from None


def register_third_party(env_id: str) -> None:
    """Register MinAtar's or Atari's envs if ``env_id`` may name one: Gymnasium no longer loads plugins.

    :param env_id: Any env id, without a module.
    """
    if _registered(env_id) is not None:
        return
    minatar = env_id.startswith("MinAtar/")
    try:
        if not minatar:
            import_module("ale_py")  # ids such as Pong-v4 bear no mark of it
        elif "MinAtar/Breakout-v1" not in gym.registry:
            import_module("minatar.gym").register_envs()
    except ImportError as error:
        if minatar or env_id.startswith("ALE/") or "NoFrameskip" in env_id:
            install = "pip install minatar" if minatar else _INSTALL_ATARI
            raise ValueError(f"Cannot make {env_id} ({error}). Install it with: {install}") from error


def _registered(env_id: str) -> EnvSpec | None:
    try:
        namespace, name, version = parse_env_id(env_id)
    except gym.error.Error as error:
        raise ValueError(str(error)) from None
    latest = find_highest_version(namespace, name) if version is None else None
    return gym.registry.get(env_id if latest is None else f"{env_id}-v{latest}")


def _refused_arguments(spec: EnvSpec, kwargs: dict[str, Any], error: TypeError) -> str | None:
    """What is wrong with the call of the env's constructor, or None if the fault lies inside it."""
    unexpected = re.search(r"unexpected keyword argument '(\w+)'", str(error))
    if unexpected and unexpected[1] in kwargs:
        creator: Any = spec.entry_point
        creator = load_env_creator(creator) if isinstance(creator, str) else creator
        parameters = inspect.signature(creator).parameters.values()
        known = [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        hint = _suggestion(unexpected[1], known) or f" It takes: {', '.join(known) or 'none'}."
        return f"it got an {unexpected[0]}.{hint}"
    trace = getattr(error.__cause__, "__traceback__", None)
    is_call = trace is not None and trace.tb_next is None
    return f"{error.__cause__} (given: {', '.join(kwargs) or 'nothing'})" if is_call else None


def _suggestion(word: str, choices: Iterable[str]) -> str:
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]!r}?" if close else ""
