"""What can be seen of an env before training on it."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from sb3_double_dueling.common.trees import by_key
from sb3_double_dueling.common.wrappers import layers
from sb3_double_dueling.sb3.checks import checked_env
from sb3_double_dueling.training.masks import INFO_KEY, has_mask_method
from sb3_double_dueling.training.outputs import check_first_output


@dataclass(frozen=True)
class Traits:
    """All that the recipe asks of an env."""

    observation_space: gym.Space
    n_envs: int = 1
    has_masks: bool = False
    has_vec_normalize: bool = False
    #: The largest value in the first observation's uint8 images.
    brightest: int = 0

    @classmethod
    def of(cls, env: VecEnv, seed: int | None) -> "Traits":
        """Look at ``env``. This resets it beneath its Vec wrappers, and so leaves any statistics alone."""
        checked_env(env)
        base = layers(env)[-1]
        obs, info = _first_output(base, seed)
        images = [key for key, part in by_key(base.observation_space).items() if is_image_space(part)]
        return cls(
            env.observation_space,
            env.num_envs,
            has_masks=has_mask_method(env) or info.get(INFO_KEY) is not None,
            has_vec_normalize=unwrap_vec_normalize(env) is not None,
            brightest=max((int(np.max(by_key(obs)[key])) for key in images), default=0),
        )


def _first_output(base: VecEnv, seed: int | None) -> tuple[Any, dict[str, Any]]:
    if not isinstance(base, DummyVecEnv):
        return base.reset(), (vars(base).get("reset_infos") or [{}])[0]
    result = base.envs[0].reset(seed=seed)
    check_first_output(type(base.envs[0].unwrapped).__name__, "reset", result, base.observation_space)
    return result
