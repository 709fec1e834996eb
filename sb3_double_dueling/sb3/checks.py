"""Checks of an env and a policy, which say what is wrong before a run wastes time on it."""

from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from sb3_contrib.qrdqn.policies import QRDQNPolicy
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor
from stable_baselines3.common.type_aliases import GymEnv, TrainFrequencyUnit
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import nn

from sb3_double_dueling import td
from sb3_double_dueling.common.rules import count
from sb3_double_dueling.common.trees import by_key
from sb3_double_dueling.envs import make_env
from sb3_double_dueling.envs.adapting import adapted, adapted_spaces
from sb3_double_dueling.heads import DuelingHead, NoisyLinear
from sb3_double_dueling.networks import ValueNetwork, starts_at_zero
from sb3_double_dueling.policies import ValuePolicy
from sb3_double_dueling.sb3.archive import Unreadable
from sb3_double_dueling.training.preprocessing import Preprocessing
from sb3_double_dueling.training.settings import Settings

#: The settings that decide which layers a network has.
NETWORK_SETTINGS = ("dueling", "noisy", "normalize_observations", "normalize_rewards", "layer_norm")


def adapted_env(env: GymEnv | str) -> GymEnv:
    """As :func:`checked_env`, but with the spaces adapted where that is needed."""
    env = make_env(env, render_if_possible=True) if isinstance(env, str) else env
    if isinstance(env, gym.Env) and hasattr(env, "observation_space") and hasattr(env, "action_space"):
        if adapted_spaces(env.observation_space, env.action_space):
            env = adapted(monitored(env))  # in the order of `train`, whose checkpoints it must fit
    elif isinstance(env, VecEnv) and adapted_spaces(env.observation_space, env.action_space):
        if type(env) is not DummyVecEnv:
            raise ValueError(
                f"The spaces inside a {type(env).__name__} cannot be adapted from outside. Build it with "
                "make_vec_env(..., wrapper_class=sb3_double_dueling.envs.adapted)."
            )
        env = DummyVecEnv([partial(adapted, inner) for inner in env.envs])
    return checked_env(env)


def monitored(env: gym.Env) -> gym.Env:
    """``env`` with one ``Monitor``. A second would replace the scores that the first took further in."""
    return env if is_wrapped(env, Monitor) else Monitor(env)


def checked_env(env: GymEnv | str) -> GymEnv:
    """The env for an id, or ``env`` itself, if a DQN can learn on it."""
    env = make_env(env, render_if_possible=True) if isinstance(env, str) else env
    if isinstance(env, gym.vector.VectorEnv):
        raise ValueError(
            "SB3 does not support Gymnasium's vector envs. Build the envs with SB3's make_vec_env."
        )
    actions, observations = (getattr(env, name, None) for name in ("action_space", "observation_space"))
    if not isinstance(observations, gym.Space) or not isinstance(actions, gym.Space):
        if type(observations).__module__.startswith("gym."):  # SB3 converts the older library's envs
            return env
        raise ValueError(
            f"env must be an id, a VecEnv, or a gymnasium.Env with an observation_space and an action_space, "
            f"not {env!r}. Call a class or a factory first; convert a PettingZoo env with SuperSuit."
        )
    hint = " Or use from_preset(env), which adapts it." if adapted_spaces(observations, actions) else ""
    if not isinstance(actions, spaces.Discrete):
        raise ValueError(
            f"A DQN needs a Discrete action space, and this env has {actions}. "
            f"Wrap the env so that it takes one number from a list, or use SAC, TD3 or PPO.{hint}"
        )
    parts = observations.spaces if isinstance(observations, spaces.Dict) else {"": observations}
    for key, part in parts.items():
        is_flat = isinstance(part, spaces.MultiDiscrete) and part.nvec.ndim == 1
        if not is_flat and not isinstance(part, spaces.Box | spaces.Discrete | spaces.MultiBinary):
            flattens = part.is_np_flattenable and not isinstance(part, spaces.Text)
            wrapper = "FlattenObservation" if flattens else "FilterObservation or TransformObservation"
            raise ValueError(
                f"SB3 cannot take {f'the part {key!r} of ' if key else ''}these observations, which is "
                f"{part}. Wrap the env in gymnasium.wrappers.{wrapper}.{hint}"
            )
    if not sum(map(spaces.flatdim, parts.values())):
        raise ValueError(f"The observation space {observations} is empty. Give it at least one number.")
    return env


def copy_containers(value: Any) -> Any:
    """SB3 writes into the dicts and lists that it is given."""
    if isinstance(value, dict):
        return {key: copy_containers(part) for key, part in value.items()}
    return list(value) if type(value) is list else value


def check_policy_class(cls: type, has_quantiles: bool) -> None:
    """Refuse the policy of another of SB3's algorithms."""
    others = (DQNPolicy if has_quantiles else QRDQNPolicy, ActorCriticPolicy, SACPolicy, TD3Policy)
    if issubclass(cls, others):
        raise ValueError(f'{cls} is the policy of another algorithm. Name one by a string: "MlpPolicy".')


def policy_options(
    cls: type[BasePolicy], given: dict[str, Any], settings: Settings, space: gym.Space, actions: gym.Space
) -> dict[str, Any]:
    """The keyword arguments for a policy class, if it and the ``given`` ones fit these spaces."""
    options = copy_containers(given)
    for name in ("activation_fn", "features_extractor_class", "optimizer_class"):
        if isinstance(value := options.get(name, nn.Module), nn.Module) or not callable(value):
            raise ValueError(f"{name} must be a class, not {value!r}.")
    if "n_quantiles" in options:
        options["n_quantiles"] = count(1).check("n_quantiles", options["n_quantiles"])
    if not issubclass(cls, ValuePolicy):
        if not (starts_at_zero(actions) and starts_at_zero(space)):
            raise ValueError(f"{cls.__name__} needs spaces that start at 0. Name the policy by a string.")
        options.pop("match_parameters", None)  # it concerns our dueling head alone
        return options
    is_for_dicts = cls._stock_extractor is CombinedExtractor and "features_extractor_class" not in options
    if is_for_dicts and not isinstance(space, spaces.Dict):
        raise ValueError(f'MultiInputPolicy takes a Dict, not {space}. Use "MlpPolicy" or "CnnPolicy".')
    for name in ("net_arch", "stream_arch"):
        if (sizes := options.get(name)) is not None:
            if not isinstance(sizes, list | tuple) or not all(map(count(1).accepts, sizes)):
                raise ValueError(f"{name} must be a list of layer sizes, such as [64, 64], not {sizes!r}.")
            options[name] = [int(size) for size in sizes]
    asked = {name: True for name in NETWORK_SETTINGS if getattr(settings, name)}
    return {"dueling": False, "noisy": False} | asked | options


def check_statistics(was_normalized: bool, preprocessing: Preprocessing) -> None:
    """Version 1 kept the statistics of a hand-made ``VecNormalize`` in a file of their own."""
    if was_normalized and preprocessing.statistics is None:
        raise ValueError(
            "This model was trained with VecNormalize, and its file has no statistics. Load it with an "
            "env that has them: VecNormalize.load(file, env), or load_checkpoint for a checkpoint."
        )


def check_images(normalizer: VecNormalize | None, options: dict[str, Any]) -> None:
    """SB3 takes a Dict's image for a vector once it is normalised, and would use no CNN for it."""
    is_custom = "features_extractor_class" in options or not options.get("normalize_images", True)
    if normalizer is None or is_custom:
        return
    for key in normalizer.norm_obs_keys or []:
        part = by_key(normalizer.observation_space)[key]
        if len(part.shape) == 3 and part.high.max() == normalizer.clip_obs:
            raise ValueError(
                f"VecNormalize would normalise the image {key!r}. Leave it out of norm_obs_keys."
            )


def check_settings(settings: Settings, objective: object, n_envs: int) -> None:
    """Refuse what the table of settings cannot judge alone."""
    if settings.train_freq.unit is TrainFrequencyUnit.EPISODE and n_envs > 1:
        raise ValueError("train_freq must be in steps if there are several envs.")
    if not isinstance(objective, td.Objective | Unreadable | None):
        raise ValueError(f"objective must be an instance of a td.Objective subclass, not {objective!r}.")
    if isinstance(objective, td.Objective) and any(part.requires_grad for part in objective.parameters()):
        raise ValueError("Only the network is trained, so an objective's parameters must be frozen.")


def check_network(net: nn.Module, settings: Settings, policy: str) -> None:
    """Refuse settings that the network was not built with."""
    built = dict(vars(net.options)) if isinstance(net, ValueNetwork) else {}
    for name, kind in {"dueling": DuelingHead, "noisy": NoisyLinear}.items():
        built[name] = any(isinstance(module, kind) for module in net.modules())
    for name in NETWORK_SETTINGS:
        if (found := built.get(name, False)) != getattr(settings, name):
            raise ValueError(
                f"{name}={not found}, but the network of {policy} is {'' if found else 'not '}{name}. "
                f'Make a model with {name}={found}, or name the policy by a string such as "MlpPolicy", '
                "or subclass one in sb3_double_dueling.policies."
            )
