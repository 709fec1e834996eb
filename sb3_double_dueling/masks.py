from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.sb3.patches import Hook, call_on_env
from sb3_double_dueling.training.masks import as_masks

_INFO_KEY = "next_action_masks"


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
