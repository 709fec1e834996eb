"""Action masks, by sb3-contrib's convention: the env has an ``action_masks()`` method."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.env_access import Hook, call_on_env

_INFO_KEY = "next_action_masks"


def as_masks(masks: Any, n_states: int, n_actions: int) -> np.ndarray:
    """``masks`` as a boolean (states, actions) array in which every state has a legal action."""
    array = np.array(masks, dtype=bool)
    if array.size not in (n_actions, n_states * n_actions) or array.shape[-1:] != (n_actions,):
        raise ValueError(
            f"Action masks of shape {array.shape} do not fit {n_states} state(s) with {n_actions} actions. "
            "Give one True or False per action."
        )
    array = array.reshape(-1, n_actions)
    if not array.any(axis=1).all():
        raise ValueError(
            f"No action is legal in env {array.any(axis=1).argmin()}, though its episode goes on. "
            "End the episode in such a state, or allow a pass action."
        )
    return array if len(array) == n_states else array.repeat(n_states, axis=0)


def check_has_masks(env: VecEnv) -> None:
    """Refuse an env that gives no masks. Asking it for one would kill a worker process."""
    if not env.has_attr("action_masks"):
        raise ValueError(
            "action_masking=True needs an env with an action_masks() method. Add one, or wrap the env in "
            "sb3_contrib.common.wrappers.ActionMasker."
        )


def current_masks(env: VecEnv) -> np.ndarray:
    """The legal actions of each env now, as a boolean (envs, actions) array."""
    return as_masks(env.env_method("action_masks"), env.num_envs, int(env.action_space.n))  # type: ignore[attr-defined]


class _ReportingStep(Hook):
    """An env's ``step`` that adds the next masks to ``info``, before an auto-reset replaces them."""

    method = "step"

    def __call__(self, action: Any) -> Any:
        result = type(self.env).step(self.env, action)
        if not result[2]:  # a terminal state has no actions, and need not be able to say so
            result[4][_INFO_KEY] = np.array(self.env.get_wrapper_attr("action_masks")(), bool)
        return result


@contextmanager
def reporting_next_masks(env: VecEnv) -> Iterator[None]:
    """Within the block, :func:`take_next_masks` also knows the last masks of truncated episodes."""
    for index in range(env.num_envs):
        call_on_env(env, index, _ReportingStep.attach)
    try:
        yield
    finally:
        with suppress(EOFError, OSError, TypeError, ValueError):  # workers die on Ctrl-C, or are in mid-step
            for index in range(env.num_envs):
                call_on_env(env, index, _ReportingStep.detach)


def take_next_masks(env: VecEnv, dones: np.ndarray, infos: list[dict[str, Any]]) -> np.ndarray:
    """The legal actions in the states that the last step led to, all False where there is no knowing."""
    n_actions = int(env.action_space.n)  # type: ignore[attr-defined]
    masks = np.zeros((env.num_envs, n_actions), np.bool_)
    for index, info in enumerate(infos):
        if _INFO_KEY in info:
            masks[index] = info.pop(_INFO_KEY)
        elif not dones[index]:
            masks[index] = env.env_method("action_masks", indices=index)[0]
    return masks
