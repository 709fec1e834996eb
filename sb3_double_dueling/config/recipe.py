"""Fits the general recipe to an env, to the run's length and to what the user has set."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from sb3_double_dueling.common.trees import by_key
from sb3_double_dueling.config.describe import describe
from sb3_double_dueling.config.hyperparams import NORMALIZE_OPTIONS, keyword_arguments, model_arguments
from sb3_double_dueling.config.traits import Traits
from sb3_double_dueling.extractors import NATURE_CNN_MIN_SIZE
from sb3_double_dueling.policies import CnnPolicy, QuantileCnnPolicy, ValuePolicy
from sb3_double_dueling.presets import recipe
from sb3_double_dueling.replay import TransitionBuffer
from sb3_double_dueling.sb3.checks import NETWORK_SETTINGS
from sb3_double_dueling.training.settings import RULES

_NUMBERS = {"vectors": recipe.VECTORS, "grids": recipe.GRIDS, "images": recipe.IMAGES}
_SHOWN = ("learning_rate", "gamma", "n_steps", "learning_starts", "target_update_interval", "buffer_size")


def wanted_envs(given: Mapping[str, Any], spec: EnvSpec | None) -> int:
    """How many envs to step at once. Two of an unknown kind might share a simulator, and spoil each other."""
    is_known = spec is not None and str(spec.entry_point).startswith(recipe.INDEPENDENT_ENVS)
    return recipe.VECTORS["n_envs"] if is_known and not _counts_episodes(given) else 1


def paced(entry: Mapping[str, Any], n_envs: int) -> dict[str, Any]:
    """The settings under which ``n_envs`` envs get as many updates per env step as the entry's get."""
    own, steps = int(entry.get("n_envs") or 1), entry.get("gradient_steps", 1)
    if own == n_envs or _counts_episodes(entry):
        return {"n_envs": n_envs}
    period = Fraction(
        RULES["train_freq"].check("train_freq", entry.get("train_freq", 4)).frequency * own, n_envs
    )
    steps = steps * period.denominator if steps > 0 else steps
    return {"n_envs": n_envs, "train_freq": period.numerator, "gradient_steps": steps}


def completed(given: Mapping[str, Any], algo: str, env: Traits) -> dict[str, Any]:
    """``given``, with the recipe's choice for each setting that it leaves open."""
    given = {key: value for key, value in given.items() if key != "recipe"}
    arguments, numbers = model_arguments(algo, given), _NUMBERS[_kind(env)]
    length = int(given.get("n_timesteps") or numbers["n_timesteps"])
    chosen: dict[str, Any] = numbers | paced(numbers, env.n_envs) | {"action_masking": env.has_masks}
    chosen |= _for_length(numbers, length)
    chosen["buffer_size"] = _buffer_size(length, env.observation_space)
    chosen |= _network(arguments, env, numbers["policy_kwargs"])
    if algo == "ddqrdqn":
        del chosen["loss"]
        chosen["policy_kwargs"]["n_quantiles"] = recipe.N_QUANTILES

    # What would collide with the user's choices gives way.
    if env.has_vec_normalize:
        chosen |= dict.fromkeys(NORMALIZE_OPTIONS.values(), False)
    if _counts_episodes(arguments):
        chosen["gradient_steps"] = -1
    if arguments.get("replay_buffer_class") not in (None, TransitionBuffer):
        chosen |= {"n_steps": 1, "cut_returns": False, "action_masking": False}
        # Hindsight needs whole episodes, and replays goals that the statistics have never seen.
        chosen["learning_starts"] = max(chosen["learning_starts"], numbers["learning_starts"])
        chosen["normalize_observations"] &= "desired_goal" not in by_key(env.observation_space)
    options = _policy_kwargs(
        chosen["policy_kwargs"], keyword_arguments("policy_kwargs", given.get("policy_kwargs"))
    )
    return chosen | given | {"n_timesteps": length, "n_envs": env.n_envs, "policy_kwargs": options}


def summary(settings: Mapping[str, Any], env: Traits) -> str:
    """What was chosen, in two lines."""
    policy, layers = describe(settings["policy"]), settings["policy_kwargs"].get("net_arch")
    envs = f"{env.n_envs} env{'s' * (env.n_envs > 1)}"
    facts = [f"{policy} {layers}" if layers else policy, f"{settings['n_timesteps']:,} steps on {envs}"]
    facts += [f"action masks {'on' if settings['action_masking'] else 'off'}"] if env.has_masks else []
    numbers = ", ".join(f"{key}={describe(settings[key])}" for key in _SHOWN)
    return f" for {_kind(env)}: {', '.join(facts)}\n  {numbers}"


def _policy_kwargs(chosen: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Merged key by key. The recipe's weight decay would mean something else to another optimizer."""
    chosen, name = dict(chosen), "optimizer_kwargs"
    options = chosen.pop(name, None)
    if options and "optimizer_class" not in given:
        given = given | {name: options | keyword_arguments(name, given.get(name))}
    return chosen | given


def _for_length(numbers: Mapping[str, Any], length: int) -> dict[str, Any]:
    growth = math.sqrt(length / numbers["n_timesteps"])
    gamma = round(1 - (1 - numbers["gamma"]) / growth, 3)
    return {
        "learning_starts": math.ceil(min(numbers["learning_starts"] * growth, length * recipe.MAX_WARM_UP)),
        "target_update_interval": math.ceil(numbers["target_update_interval"] * growth),
        "gamma": max(numbers["gamma"], min(gamma, recipe.LONG_RUN_GAMMA)),
    }


def _counts_episodes(entry: Mapping[str, Any]) -> bool:
    return (
        RULES["train_freq"].check("train_freq", entry.get("train_freq", 1)).unit is TrainFrequencyUnit.EPISODE
    )


def _planes(env: Traits) -> list[gym.Space]:
    """The parts of the observation that a CNN can take."""
    parts = [part for part in by_key(env.observation_space).values() if len(part.shape) == 3]
    return [part for part in parts if sorted(part.shape)[1] >= 3]


def _kind(env: Traits) -> str:
    planes = _planes(env)
    is_large = any(sorted(part.shape or ())[1] >= NATURE_CNN_MIN_SIZE for part in planes)
    if any(map(is_image_space, planes)):  # a game may well start on a black screen
        is_large = env.brightest > recipe.MAX_GRID_VALUE or (is_large and env.brightest == 0)
    return "images" if is_large else "grids" if planes else "vectors"


def _network(given: Mapping[str, Any], env: Traits, dense: Mapping[str, Any]) -> dict[str, Any]:
    """The policy, its arguments, and any of the network's settings that cannot be used."""
    planes, parts = _planes(env), by_key(env.observation_space)
    policy = given.get(
        "policy", "MultiInputPolicy" if "" not in parts else "CnnPolicy" if planes else "MlpPolicy"
    )
    if isinstance(policy, type) and not issubclass(policy, ValuePolicy):
        return {"policy": policy, "policy_kwargs": {}} | dict.fromkeys(NETWORK_SETTINGS, False)
    is_cnn = policy == "CnnPolicy" or (
        isinstance(policy, type) and issubclass(policy, CnnPolicy | QuantileCnnPolicy)
    )
    chosen: dict[str, Any] = {"policy": policy, "policy_kwargs": {} if is_cnn else dict(dense)}
    # Statistics for each cell would blow up the rare ones, and a CNN needs one scale for all.
    if len(planes) == len(parts) and all(map(_is_in_scale, planes)):
        chosen["normalize_observations"] = False
    has_pixels = _kind(env) == "images" and any(map(is_image_space, planes))
    if planes and not has_pixels and "features_extractor_class" not in given.get("policy_kwargs", {}):
        chosen["policy_kwargs"]["normalize_images"] = False  # which also gives a Dict's grids a CNN
    return chosen


def _is_in_scale(space: gym.Space) -> bool:
    if is_image_space(space) or not isinstance(space, gym.spaces.Box):
        return True
    return 1 <= np.abs([space.low, space.high]).max() <= recipe.MAX_GRID_VALUE


def _buffer_size(length: int, space: gym.Space) -> int:
    size = sum(math.prod(part.shape) * part.dtype.itemsize for part in by_key(space).values())
    wanted = min(max(length, recipe.MIN_BUFFER_SIZE), recipe.MAX_BUFFER_SIZE)
    return max(min(wanted, recipe.MAX_BUFFER_BYTES // size), 1)
