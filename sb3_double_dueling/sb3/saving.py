"""Reading a model's file of any version through SB3's ``load``, and the run that a checkpoint adds to it."""

import inspect
from typing import Any, TypeVar

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecTransposeImage

from sb3_double_dueling.common.rng import get_rng_state, set_rng_state
from sb3_double_dueling.common.suggestions import check_names
from sb3_double_dueling.extractors import SmallCNN, fits_nature_cnn, is_large_float_image
from sb3_double_dueling.policies import CnnPolicy, QuantileCnnPolicy, ValuePolicy
from sb3_double_dueling.sb3.archive import Archive
from sb3_double_dueling.sb3.checks import NETWORK_SETTINGS, adapted_env
from sb3_double_dueling.sb3.env_state import EnvState
from sb3_double_dueling.training.collector import Collector
from sb3_double_dueling.training.preprocessing import Preprocessing

Algorithm = TypeVar("Algorithm", bound=BaseAlgorithm)
#: Without these, no agent can be built.
_NEEDED = ("policy_class", "policy_kwargs", "observation_space", "action_space", "replay_buffer_kwargs")


def with_wrappers(env: GymEnv | str, preprocessing: Preprocessing, space: Any) -> GymEnv:
    """``env`` with adapted spaces, and under the frame stack and the statistics of training that it lacks."""
    env = adapted_env(env)
    if preprocessing.n_stack == 1 and preprocessing.statistics is None:
        return env
    venv = BaseAlgorithm._wrap_env(env)
    if venv is not env and isinstance(venv, VecTransposeImage):  # SB3 adds it again, outside the others
        venv = venv.venv
    return preprocessing.wrap(venv, space)


def read_model(
    cls: type[Algorithm], archive: Archive, env: GymEnv | str | None, changes: dict[str, Any], **options: Any
) -> Algorithm:
    """The model in a zip. ``changes`` are settings, and ``options`` the other arguments of SB3's ``load``."""
    parameters = [inspect.signature(owner).parameters for owner in cls.__mro__ if changes]
    check_names(changes, set(archive.data).union(*parameters) - {"policy"}, "setting")
    for name in NETWORK_SETTINGS:
        if changes.get(name, saved := archive.data.get(name, False)) != saved:
            raise ValueError(
                f"This model was trained with {name}={saved}, and its weights fit no other network. Leave "
                "that argument out, or build a new model."
            )
    if "stats_window_size" in changes:
        changes["_stats_window_size"] = changes.pop("stats_window_size")

    unreadable, given = archive.unreadable(), options.pop("custom_objects") or {}
    replacements = {name: changes.get(name, stand_in) for name, stand_in in unreadable.items()} | given
    for name in _NEEDED:
        if name in unreadable and replacements[name] is unreadable[name]:
            raise unreadable[name].error()
    space = archive.attribute("observation_space", replacements)
    if archive.version < 2:
        arguments = changes.pop("policy_kwargs", None) or archive.attribute("policy_kwargs", replacements)
        policy = archive.attribute("policy_class", replacements)
        replacements["policy_kwargs"] = _older_defaults(policy, arguments, space, archive) | arguments
    if archive.version == 0:
        changes = _stock_settings(archive, replacements) | changes
    env = None if env is None else with_wrappers(env, archive.preprocessing(), space)

    # SB3 would seed the global generators, so that all that follows a load repeated itself.
    rngs, load = get_rng_state(), vars(BaseAlgorithm)["load"].__func__
    model = load(cls, archive.file, env, custom_objects=replacements, **options, **{"seed": None} | changes)
    if changes.get("seed") is None:
        set_rng_state(rngs)
    model.seed = changes.get("seed", archive.attribute("seed", replacements))
    vars(model).pop("_capture", None)  # version 1 saved it
    return model


def _older_defaults(policy: type, arguments: dict[str, Any], space: Any, archive: Archive) -> dict[str, Any]:
    """The ``policy_kwargs`` that build the network that the defaults of version 1 built."""
    defaults: dict[str, Any] = {}
    if issubclass(policy, ValuePolicy) and archive.data.get("dueling"):
        defaults["match_parameters"] = True
    is_cnn = issubclass(policy, CnnPolicy | QuantileCnnPolicy) and is_large_float_image(space)
    if is_cnn and not fits_nature_cnn(space, ValuePolicy.takes_normalized_images(arguments)):
        defaults["features_extractor_class"] = SmallCNN
    return defaults


def _stock_settings(archive: Archive, replacements: dict[str, Any]) -> dict[str, Any]:
    """The settings under which a stock model trains on as it would have."""
    settings: dict[str, Any] = {"double": False, "dueling": False, "exploration_schedule": None}
    # SB3 saves the class and the arguments that it chose itself, which then override n_steps and gamma.
    buffer_class = archive.data.get("replay_buffer_class") or {}
    if buffer_class.get("__module__") == "stable_baselines3.common.buffers":
        options = dict(archive.attribute("replay_buffer_kwargs", replacements))
        options.pop("gamma", None)
        n_steps = options.pop("n_steps", 1)
        settings |= {"replay_buffer_class": None, "replay_buffer_kwargs": options, "n_steps": n_steps}
    return settings


def get_run(model: BaseAlgorithm, collector: Collector, env_state: EnvState) -> dict[str, Any]:
    """The step in flight, the env and the random generators, as plain data."""
    collector.rollout.needs_reset |= env_state.was_used()
    return {
        "rollout": collector.get_state(),
        "env": env_state.get(),
        "rngs": get_rng_state(model.device),
        "device": model.device.type,
        "shares_action_space": model.action_space is env_state.env.action_space,
        "action_rng": model.action_space.np_random.bit_generator.state,
    }


def set_run(run: dict[str, Any], model: BaseAlgorithm, collector: Collector, env_state: EnvState) -> None:
    """Put back what :func:`get_run` gave."""
    goes_on = env_state.set(run["env"])
    collector.set_state(run["rollout"])
    if not goes_on:
        collector.rollout.needs_reset = True
        if model.seed is not None:
            env_state.env.seed(model.seed + model.num_timesteps)  # not the run's first episodes again
    if run["shares_action_space"]:  # an env that samples from it shares the model's generator
        model.action_space = env_state.env.action_space
    model.action_space.np_random.bit_generator.state = run["action_rng"]
    set_rng_state(run["rngs"], model.device)
