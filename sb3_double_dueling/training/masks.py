"""Action masks: from an env's ``action_masks()`` as in sb3-contrib, or from ``info["action_mask"]``."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.common.rules import as_flags
from sb3_double_dueling.common.wrappers import layers

INFO_KEY = "action_mask"
#: Where a step's info may hold what action_masks() gave before an automatic reset.
NEXT_KEY = "next_action_masks"


def as_masks(masks: Any, n_states: int, n_actions: int, required: bool = False) -> np.ndarray | None:
    """``masks`` as a boolean (states, actions) array in which every state has a legal action.

    :param required: Whether None is an error, as it is for a model that was trained with masks.
    """
    if masks is None:
        if required:
            raise ValueError(
                "This model was trained with action masks and got none, so it could choose an illegal "
                "action. Pass the mask. To evaluate it, use sb3_contrib.common.maskable's evaluate_policy "
                "and MaskableEvalCallback."
            )
        return None
    array = as_flags(masks, n_actions).reshape(-1, n_actions)
    if len(array) not in (1, n_states):
        raise ValueError(f"There are {len(array)} action masks for {n_states} state(s). Give one for each.")
    if not all(map(any, array.tolist())):
        raise ValueError(
            f"No action is legal in env {array.any(axis=1).argmin()}, though its episode goes on. "
            "End the episode in such a state, or allow a pass action."
        )
    return array.repeat(n_states // len(array), axis=0)  # always a copy, so the env may reuse its own


def has_mask_method(env: VecEnv) -> bool:
    """Asking an env for a method that it lacks would kill a worker process."""
    try:
        return env.has_attr("action_masks")
    except (AttributeError, NotImplementedError):  # a third party's VecEnv may not reach its envs
        return False


class MaskReader:
    """Reads the legal actions of a VecEnv's envs. Tell it of each reset and each step."""

    def __init__(self, env: VecEnv) -> None:
        self.env, self._base = env, layers(env)[-1]
        self.n_actions = int(env.action_space.n)  # type: ignore[attr-defined]
        self.has_method = has_mask_method(env)
        #: The masks in the newest infos.
        self.reported: list[Any] = [None] * env.num_envs

    def note_reset(self) -> None:
        self.note_step(np.ones(self.env.num_envs, bool), [{}] * self.env.num_envs)

    def note_step(self, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        if not self.has_method:
            # After an automatic reset, the step's info describes the episode that ended.
            firsts = vars(self._base).get("reset_infos") or [{}] * len(infos)
            rows = zip(firsts, dones, infos, strict=True)
            self.reported = [(first if done else info).get(INFO_KEY) for first, done, info in rows]

    def read(self) -> np.ndarray:
        """The legal actions now, as a boolean (envs, actions) array."""
        masks = self.env.env_method("action_masks") if self.has_method else self.reported
        if any(mask is None for mask in masks):
            raise ValueError(
                f'Action masking needs an env with an action_masks() method, or with info["{INFO_KEY}"] '
                "after each reset and step. Add one, or use sb3_contrib.common.wrappers.ActionMasker."
            )
        return as_masks(masks, self.env.num_envs, self.n_actions)  # type: ignore[return-value]

    def next_masks(self, dones: np.ndarray, infos: list[dict[str, Any]]) -> np.ndarray:
        """Note a step, and give the legal actions in the states that it led to: none where unknown."""
        self.note_step(dones, infos)
        masks = np.zeros((len(infos), self.n_actions), bool)
        for index, info in enumerate(infos):
            mask = info.pop(NEXT_KEY, None) if self.has_method else info.get(INFO_KEY)
            if mask is None and self.has_method and not dones[index]:
                mask = self.env.env_method("action_masks", indices=index)[0]
            if mask is not None and (not dones[index] or info.get("TimeLimit.truncated")):
                masks[index] = as_flags(mask, self.n_actions)
        return masks
