"""A record of SB3's Vec wrappers between an env and a model, so that the model need not lose them."""

import pickle
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
from gymnasium import spaces
from gymnasium.spaces import flatdim
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecExtractDictObs,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
    unwrap_vec_normalize,
)

from sb3_double_dueling.common.trees import leaves
from sb3_double_dueling.common.wrappers import layers


@dataclass
class Preprocessing:
    """What is done to an observation, in this order. Parts are named as ``by_key`` names them."""

    #: The part of a Dict that is kept.
    extracted: str | None = None
    #: The images whose channels move to the front.
    transposed: list[str] = field(default_factory=list)
    n_stack: int = 1
    #: The axis along which each part is stacked, once it is transposed.
    stack_axes: dict[str, int] = field(default_factory=dict)
    #: A pickled VecNormalize, as its ``save`` writes it.
    statistics: bytes | None = None

    @classmethod
    def of(cls, env: VecEnv | None) -> "Preprocessing":
        """What the wrappers of ``env`` do now."""
        found = cls()
        for layer in reversed(layers(env) if env else []):
            if isinstance(layer, VecExtractDictObs):
                found.extracted = layer.key
            elif isinstance(layer, VecFrameStack):
                stack: Any = layer.stacked_obs
                parts = vars(stack).get("sub_stacked_observations", {"": stack})
                found.n_stack *= stack.n_stack
                found.stack_axes = {key: 0 if part.channels_first else -1 for key, part in parts.items()}
            elif isinstance(layer, VecTransposeImage) and not layer.skip:
                is_dict = isinstance(layer.observation_space, spaces.Dict)
                found.transposed = list(layer.image_space_keys) if is_dict else [""]
                found.stack_axes |= {
                    key: axis + 1 for key, axis in found.stack_axes.items() if key in found.transposed
                }
            elif isinstance(layer, VecNormalize):
                found.statistics = cloudpickle.dumps(layer)
        return found

    def normalizer(self) -> VecNormalize | None:
        """A new copy of the ``VecNormalize``. It wraps no env, so it cannot be copied or pickled again."""
        return None if self.statistics is None else pickle.loads(self.statistics)

    def wrap(self, env: VecEnv, space: spaces.Space) -> VecEnv:
        """``env`` under the frame stack and the statistics that it lacks. Its own statistics stay.

        :param space: The model's observation space.
        """
        is_smaller = flatdim(env.observation_space) < flatdim(space)
        if self.n_stack > Preprocessing.of(env).n_stack == 1 and is_smaller:
            order = {
                key: "first" if axis == (key in self.transposed) else "last"
                for key, axis in self.stack_axes.items()
            }
            env = VecFrameStack(env, self.n_stack, order.get("", order))
        normalizer, own = self.normalizer(), unwrap_vec_normalize(env)
        if normalizer is None or (own is not None and has_statistics(own)):
            return env
        if own is not None:
            vars(own).update({name: value for name, value in vars(normalizer).items() if "_rms" in name})
            return env
        normalizer.set_venv(env)
        normalizer.metadata = env.metadata
        return normalizer


def has_statistics(normalizer: VecNormalize) -> bool:
    """Whether it has seen any step. A ``RunningMeanStd`` starts with a count just above zero."""
    return any(part.count >= 1 for part in leaves(normalizer.ret_rms, vars(normalizer).get("obs_rms")))
