"""From what the user passed to a VecEnv that is ready to be measured on."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import gymnasium as gym
from stable_baselines3.common import monitor
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from sb3_double_dueling.envs import make_env
from sb3_double_dueling.gap.copying import WHAT_TO_PASS, copy_envs
from sb3_double_dueling.gap.probe import probed, running_statistics
from sb3_double_dueling.gap.units import check_same_wrappers, choose_vec_wrappers, rewrap
from sb3_double_dueling.masks import check_has_masks
from sb3_double_dueling.sb3.patches import call_on_env, overridden

EnvSource = str | gym.Env | VecEnv | Callable[[], gym.Env | VecEnv] | None


def _innermost(env: gym.Env | VecEnv) -> set[int]:
    base = env.unwrapped
    return {id(inner.unwrapped) for inner in base.envs} if isinstance(base, DummyVecEnv) else {id(base)}


def is_training_env(model: OffPolicyAlgorithm, env: Any) -> bool:
    """Whether stepping ``env`` would step an env that the model trains on."""
    if model.env is None or not isinstance(env, gym.Env | VecEnv):
        return False
    return not _innermost(env).isdisjoint(_innermost(model.env))


def _stop_rendering(env: gym.Env) -> None:
    vars(env.unwrapped)["render_mode"] = None


def _close(env: gym.Env | VecEnv) -> None:
    # An env in "human" mode may close the one window, which is the training env's.
    if isinstance(env, VecEnv):
        for index in range(env.num_envs):
            call_on_env(env, index, _stop_rendering)
    else:
        _stop_rendering(env)
    env.close()


def _build(model: OffPolicyAlgorithm, factory: Callable[[], Any], n_envs: int, undo: ExitStack) -> VecEnv:
    envs: list[Any] = []
    while len(envs) < n_envs:
        # The factory is often the one that built the training env, and would empty its Monitor file.
        with overridden(monitor, ResultsWriter=lambda *args, **kwargs: None):
            env = factory()
        if not isinstance(env, gym.Env | VecEnv):
            raise ValueError(f"The env factory returned {env!r}, not a gymnasium.Env or a VecEnv.")
        if is_training_env(model, env):
            raise ValueError("The env factory returned the training env itself. Make it build a new one.")
        if envs and env.unwrapped is envs[0].unwrapped:
            undo.pop_all()  # `lambda: env`: the env is the caller's, and stays open
            break
        undo.callback(_close, env)
        if isinstance(env, VecEnv):
            return env
        envs.append(env)
    return _vectorize(envs)


def _vectorize(envs: list[gym.Env]) -> DummyVecEnv:
    return DummyVecEnv([iter(envs).__next__] * len(envs))


@contextmanager
def opened(model: OffPolicyAlgorithm, env: EnvSource, n_envs: int) -> Iterator[VecEnv]:
    """
    Give ``env`` as a VecEnv. What is built here is closed when the block ends.

    :param model: Its training env is copied if ``env`` is None or that env itself
    :param env: An id, a factory, an env or a VecEnv
    :param n_envs: How many envs to build, where there is a choice
    """
    with ExitStack() as undo:
        if env is None or is_training_env(model, env):
            if model.env is None:
                raise ValueError(f"The model has no training env to copy. {WHAT_TO_PASS}")
            copies = copy_envs(model.env, n_envs)
            undo.callback(_close, copies)
            yield copies
        elif isinstance(env, VecEnv):
            yield env
        elif isinstance(env, gym.Env):
            yield _vectorize([env])
        elif isinstance(env, str):
            yield _build(model, lambda: make_env(env), n_envs, undo)
        elif callable(env):
            yield _build(model, env, n_envs, undo)
        else:
            raise ValueError(f"env must be an id, a factory, a gymnasium.Env or a VecEnv, not {env!r}.")


@contextmanager
def prepared(model: OffPolicyAlgorithm, venv: VecEnv, check_wrappers: bool) -> Iterator[VecEnv]:
    """
    Give a view of ``venv`` with probes on its envs, under the Vec wrappers that the model trains with.

    :param model: The model to measure
    :param venv: From ``opened``
    :param check_wrappers: Whether to refuse Gymnasium wrappers that differ from the training env's
    """
    templates = choose_vec_wrappers(venv, model.env)
    if getattr(model, "action_masking", False):
        check_has_masks(venv)
    statistics: dict[str, Any] = {}
    if model.env is not None:
        if check_wrappers:
            check_same_wrappers(venv, model.env)
        statistics = call_on_env(model.env, 0, running_statistics) or {}
    # Such a buffer stores a truncation as a termination, so that is the return which Q learns.
    finite_horizon = not model.replay_buffer_kwargs.get("handle_timeout_termination", True)
    with probed(venv.unwrapped, finite_horizon, statistics) as base:
        view = model._wrap_env(rewrap(base, templates))
        for name in ("observation_space", "action_space"):
            if getattr(view, name) != getattr(model, name):
                raise ValueError(
                    f"The evaluation env's {name} is {getattr(view, name)} and the model's is "
                    f"{getattr(model, name)}. Pass the env that the model was trained on, with its wrappers."
                )
        # It is usual to switch norm_reward off for evaluation, but Q stays in the units that it learnt.
        scaled = getattr(model, "learns_scaled_rewards", None)
        if scaled is not None and (normalizer := unwrap_vec_normalize(view)) is not None:
            normalizer.norm_reward = scaled  # on rewrap's copy
        yield view
