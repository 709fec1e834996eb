"""Checks of an env and a policy, which say what is wrong before a run wastes time on it."""

from typing import Any

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor
from stable_baselines3.common.type_aliases import GymEnv, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_double_dueling import td
from sb3_double_dueling.common.rules import count
from sb3_double_dueling.common.trees import by_key
from sb3_double_dueling.envs import make_env
from sb3_double_dueling.heads import DuelingHead, NoisyLinear
from sb3_double_dueling.networks import starts_at_zero
from sb3_double_dueling.policies import ValuePolicy
from sb3_double_dueling.sb3.archive import Unreadable
from sb3_double_dueling.training.settings import Settings

#: The settings that decide which layers a network has.
NETWORK_SETTINGS = ("dueling", "noisy", "normalize_observations", "normalize_rewards")


def checked_env(env: GymEnv | str) -> GymEnv:
    """The env for an id, or ``env`` itself, if a DQN can learn on it."""
    env = make_env(env, render_if_possible=True) if isinstance(env, str) else env
    if isinstance(env, gym.vector.VectorEnv):
        raise ValueError(
            "SB3 takes no Gymnasium vector env. Use stable_baselines3.common.env_util.make_vec_env."
        )
    actions, observations = (getattr(env, name, None) for name in ("action_space", "observation_space"))
    if not isinstance(observations, gym.Space) or not isinstance(actions, gym.Space):
        if type(observations).__module__.startswith("gym."):  # SB3 converts the older library's envs
            return env
        raise ValueError(
            f"env must be an id, a VecEnv, or a gymnasium.Env with an observation_space and an action_space, "
            f"not {env!r}. Call a class or a factory first; convert a PettingZoo env with SuperSuit."
        )
    if not isinstance(actions, spaces.Discrete):
        raise ValueError(
            f"A DQN needs a Discrete action space, and this env has {actions}. "
            "Wrap the env so that it takes one number from a list, or use SAC, TD3 or PPO."
        )
    for key, part in (
        observations.spaces if isinstance(observations, spaces.Dict) else {"": observations}
    ).items():
        is_flat = isinstance(part, spaces.MultiDiscrete) and part.nvec.ndim == 1
        if not is_flat and not isinstance(part, spaces.Box | spaces.Discrete | spaces.MultiBinary):
            wrapper = (
                "FlattenObservation"
                if part.is_np_flattenable and not isinstance(part, spaces.Text)
                else "FilterObservation or TransformObservation"
            )
            raise ValueError(
                f"SB3 cannot take {f'the part {key!r} of ' if key else ''}these observations, which is "
                f"{part}. Wrap the env in gymnasium.wrappers.{wrapper}."
            )
    return env


def check_policy(
    cls: type[BasePolicy], options: dict[str, Any], space: spaces.Space, actions: spaces.Space
) -> None:
    """Refuse a policy class or ``policy_kwargs`` that do not fit these spaces."""
    if not issubclass(cls, ValuePolicy) and not (starts_at_zero(actions) and starts_at_zero(space)):
        raise ValueError(f"{cls.__name__} needs spaces that start at 0. Name the policy by a string.")
    is_for_dicts = getattr(cls, "_stock_extractor", None) is CombinedExtractor
    if is_for_dicts and not isinstance(space, spaces.Dict) and "features_extractor_class" not in options:
        raise ValueError(
            f'MultiInputPolicy is for Dict observations, not {space}. Use "MlpPolicy" or "CnnPolicy".'
        )
    for name in ("net_arch", "stream_arch"):
        sizes = options.get(name)
        if sizes is not None and issubclass(cls, ValuePolicy):
            if not isinstance(sizes, list | tuple) or not all(map(count(1).accepts, sizes)):
                raise ValueError(f"{name} must be a list of layer sizes, such as [64, 64], not {sizes!r}.")
            options[name] = [int(size) for size in sizes]
    if isinstance(activation := options.get("activation_fn", nn.ReLU), nn.Module) or not callable(activation):
        raise ValueError(f"activation_fn must be a class, such as torch.nn.ReLU, not {activation!r}.")


def check_images(normalizer: VecNormalize | None, options: dict[str, Any]) -> None:
    """SB3 takes a Dict's image for a vector once it is normalised, and would use no CNN for it."""
    if (
        normalizer is None
        or "features_extractor_class" in options
        or not options.get("normalize_images", True)
    ):
        return
    for key, part in by_key(normalizer.observation_space).items():
        if (
            key in (normalizer.norm_obs_keys or [])
            and len(part.shape) == 3
            and part.high.max() == normalizer.clip_obs
        ):
            raise ValueError(
                f"VecNormalize turns the image {key!r} into floats. Leave it out of norm_obs_keys."
            )


def check_settings(settings: Settings, objective: object, n_envs: int) -> None:
    """Refuse what the table of settings cannot judge alone."""
    if settings.train_freq.unit is TrainFrequencyUnit.EPISODE and n_envs > 1:
        raise ValueError("train_freq must be in steps if there are several envs.")
    if not isinstance(objective, td.Objective | Unreadable | None):
        raise ValueError(f"objective must be an instance of a td.Objective subclass, not {objective!r}.")
    if isinstance(objective, td.Objective) and any(part.requires_grad for part in objective.parameters()):
        raise ValueError(
            "Only the network is trained, so an objective's parameters must be frozen or buffers."
        )


def check_network(net: nn.Module, settings: Settings, policy: str) -> None:
    """Refuse settings that the network was not built with."""
    kinds = {type(module) for module in net.modules()}
    built = vars(net)["options"].__dict__ if "options" in vars(net) else {}
    built = built | {
        "dueling": any(issubclass(kind, DuelingHead) for kind in kinds),
        "noisy": any(issubclass(kind, NoisyLinear) for kind in kinds),
    }
    for name in NETWORK_SETTINGS:
        if (found := built.get(name, False)) != getattr(settings, name):
            raise ValueError(
                f"{name}={not found}, but the network of {policy} is {'' if found else 'not '}{name}. "
                f'Make a model with {name}={found}, or name the policy by a string such as "MlpPolicy", '
                "or subclass one in sb3_double_dueling.policies."
            )
