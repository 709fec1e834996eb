"""What goes into a model's, a buffer's and a checkpoint's file, and how each is read back."""

import inspect
import io
import pickle
from collections.abc import Iterable
from copy import copy, deepcopy
from typing import IO, TYPE_CHECKING, Any, TypeVar

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecTransposeImage
from stable_baselines3.her import HerReplayBuffer

from sb3_double_dueling import td
from sb3_double_dueling.common.files import PathOrFile, open_to_load
from sb3_double_dueling.common.rng import get_rng_state, set_rng_state
from sb3_double_dueling.common.suggestions import check_names
from sb3_double_dueling.extractors import SmallCNN, fits_nature_cnn, is_large_float_image
from sb3_double_dueling.policies import CnnPolicy, QuantileCnnPolicy, ValuePolicy
from sb3_double_dueling.replay import STOCK_BUFFERS, TransitionBuffer, upgrade
from sb3_double_dueling.sb3.archive import Archive, add_entries, reading
from sb3_double_dueling.sb3.checks import NETWORK_SETTINGS, checked_env
from sb3_double_dueling.training.collector import Rollout, Step
from sb3_double_dueling.training.preprocessing import Preprocessing

if TYPE_CHECKING:
    from sb3_double_dueling.sb3.base import DoubleDuelingBase

Model = TypeVar("Model", bound="DoubleDuelingBase")
#: Without these, no network can be built.
_NEEDED_TO_PLAY = (
    "policy_class",
    "policy_kwargs",
    "observation_space",
    "action_space",
    "replay_buffer_kwargs",
)


def write(model: Model, file: IO[bytes], pickles: dict[str, Any], *selection: Iterable[str] | None) -> None:
    """Write SB3's zip and our entries. ``selection`` is SB3's ``exclude`` and ``include``."""
    if not file.readable() or not file.seekable():  # adding to a zip means reading it
        write(model, whole := io.BytesIO(), pickles, *selection)
        file.write(whole.getbuffer())
        return
    stand_in, objective = copy(model), deepcopy(model.objective)  # SB3 saves an object's __dict__
    vars(stand_in).update(_last_obs=model._last_obs, _last_original_obs=model._last_original_obs)
    vars(stand_in)["objective"] = objective.cpu() if isinstance(objective, td.Objective) else objective
    BaseAlgorithm.save(stand_in, file, *selection)  # type: ignore[arg-type]
    add_entries(file, model.known_preprocessing(), model.attachments, pickles)


def with_wrappers(env: GymEnv | str, preprocessing: Preprocessing, space: Any) -> GymEnv:
    """``env`` under the frame stack and the statistics of training, where it lacks them."""
    env = checked_env(env)
    if preprocessing.n_stack == 1 and preprocessing.statistics is None:
        return env
    venv = BaseAlgorithm._wrap_env(env)
    return preprocessing.wrap(
        venv.venv if venv is not env and isinstance(venv, VecTransposeImage) else venv, space
    )


def read(
    cls: type[Model], archive: Archive, env: GymEnv | str | None, changes: dict[str, Any], **arguments: Any
) -> Model:
    """The model in a zip. ``changes`` are settings, and ``arguments`` the others of SB3's ``load``."""
    if archive.has_quantiles != cls._has_quantiles:
        other = "DoubleDuelingQRDQN" if archive.has_quantiles else "DoubleDuelingDQN"
        raise ValueError(f"This file holds another kind of model. Load it with {other}.load().")
    parameters = [inspect.signature(owner.__init__).parameters for owner in cls.__mro__ if changes]  # type: ignore[misc]
    check_names(changes, set(archive.data).union(*parameters) - {"policy"}, "setting")
    for name in NETWORK_SETTINGS:
        if changes.get(name, saved := archive.data.get(name, False)) != saved:
            raise ValueError(f"This model was trained with {name}={saved}, and its weights fit no other net.")
    if "stats_window_size" in changes:
        changes["_stats_window_size"] = changes.pop("stats_window_size")

    unreadable, given = archive.unreadable(), arguments.pop("custom_objects", None) or {}
    replacements = unreadable | {name: changes[name] for name in unreadable if name in changes} | given
    for name in _NEEDED_TO_PLAY:
        if name in unreadable and replacements[name] is unreadable[name]:
            unreadable[name]()
    space, preprocessing = archive.attribute("observation_space", replacements), archive.preprocessing()
    if archive.version < 2:
        options = changes.pop("policy_kwargs", None) or archive.attribute("policy_kwargs", replacements)
        replacements["policy_kwargs"] = _older_options(archive, replacements, space) | options
    if archive.version == 0:
        changes = _stock_settings(archive, replacements) | changes
    env = None if env is None else with_wrappers(env, preprocessing, space)

    # SB3 would seed the global generators, so that all that follows a load repeated itself.
    rngs, is_seeded = get_rng_state(), changes.get("seed") is not None
    load = BaseAlgorithm.load.__func__  # type: ignore[attr-defined]
    model: Model = load(
        cls, archive.file, env, custom_objects=replacements, **arguments, **{"seed": None} | changes
    )
    if not is_seeded:
        set_rng_state(rngs)
    if "seed" not in changes:
        model.seed, model.seeds_next_run = archive.attribute("seed", replacements), True
    vars(model).pop("_capture", None)
    model.attachments, model.saved_preprocessing = archive.attachments(), preprocessing
    return model


def _older_options(archive: Archive, replacements: dict[str, Any], space: Any) -> dict[str, Any]:
    """The ``policy_kwargs`` that build the network that the defaults of version 1 built."""
    cls = archive.attribute("policy_class", replacements)
    options: dict[str, Any] = {}
    if issubclass(cls, ValuePolicy) and archive.data.get("dueling"):
        options["match_parameters"] = True
    saved = archive.attribute("policy_kwargs", replacements)
    normalized = (saved.get("features_extractor_kwargs") or {}).get(
        "normalized_image", not saved.get("normalize_images", True)
    )
    if (
        issubclass(cls, CnnPolicy | QuantileCnnPolicy)
        and is_large_float_image(space)
        and not fits_nature_cnn(space, normalized)
    ):
        options["features_extractor_class"] = SmallCNN
    return options


def _stock_settings(archive: Archive, replacements: dict[str, Any]) -> dict[str, Any]:
    """The settings under which a stock model trains on as it would have."""
    settings: dict[str, Any] = {"double": False, "dueling": False, "exploration_schedule": None}
    # SB3 saves the class and the arguments that it chose itself, which then override n_steps and gamma.
    if (archive.data.get("replay_buffer_class") or {}).get(
        "__module__"
    ) == "stable_baselines3.common.buffers":
        options = dict(archive.attribute("replay_buffer_kwargs", replacements))
        options.pop("gamma", None)
        n_steps = options.pop("n_steps", 1)
        settings |= {"replay_buffer_class": None, "replay_buffer_kwargs": options, "n_steps": n_steps}
    return settings


def read_buffer(model: Model, path: PathOrFile) -> ReplayBuffer:
    """The buffer in a file, if it suits the model."""
    with open_to_load(path, ".pkl") as file, reading(path, "a saved replay buffer"):
        if file.read(1) != pickle.PROTO:  # some text would pass for the oldest kind of pickle
            raise pickle.UnpicklingError("it is no pickle")
        file.seek(-1, io.SEEK_CUR)
        buffer = pickle.load(file)
    if not isinstance(buffer, BaseBuffer):
        raise ValueError(f"{path} holds a {type(buffer).__name__}, not a replay buffer. Check the path.")
    for name in ("n_envs", "observation_space", "action_space"):
        if getattr(buffer, name) != getattr(model, name):
            raise ValueError(
                f"{path} was filled with {name}={getattr(buffer, name)}, and this model has "
                f"{getattr(model, name)}. Load it into a model whose env is like the one that filled it."
            )
    if model.action_masking and getattr(buffer, "next_masks", None) is None and buffer.size():
        raise ValueError(f"{path} holds no action masks. Fill a buffer with action_masking=True.")
    return buffer  # type: ignore[return-value]


def adopt_buffer(model: Model, buffer: ReplayBuffer) -> None:
    """Give the model a loaded buffer, as one of its own kind and size where that loses nothing."""
    if type(buffer) in (*STOCK_BUFFERS, TransitionBuffer) and type(model.replay_buffer) is TransitionBuffer:
        model.buffer_size = max(model.buffer_size, buffer.size() * model.n_envs)
        if type(buffer) in STOCK_BUFFERS or buffer.buffer_size != max(model.buffer_size // model.n_envs, 1):
            buffer = upgrade(buffer, model.buffer_size)
    buffer.device = model.device
    if isinstance(buffer, HerReplayBuffer):
        if model.env is None:
            raise ValueError("A HerReplayBuffer needs the env. Pass one to load(), or call set_env().")
        buffer.set_env(model.env)
    model.replay_buffer = buffer
    model.apply_settings()


def run_state(model: Model) -> dict[str, Any]:
    """What a checkpoint holds beside the model and its buffer, as plain data."""
    if model.env is None:
        raise ValueError("A model with no env has no run to checkpoint. Use save().")
    state, rollout = model.follow_env(), vars(model.collector.rollout).copy()
    rollout["pending"] = rollout["pending"] and rollout["pending"]._asdict()
    rollout["needs_reset"] = model.collector.must_reset() or state.was_used()
    return {
        "rollout": rollout,
        "env": state.capture(),
        "rngs": get_rng_state(model.device),
        "device": model.device.type,
        "pays": model.learner.pays,
        "shares_action_space": model.action_space is model.env.action_space,
        "action_rng": model.action_space.np_random.bit_generator.state,
    }


def restore_run(model: Model, archive: Archive) -> None:
    """Put a checkpoint's run into the model that was read from it, its env and the global generators."""
    if model.n_envs != archive.data["n_envs"]:
        raise ValueError(f"This run has {archive.data['n_envs']} envs, not {model.n_envs}. Pass as many.")
    run, env = archive.unpickled("run"), model.follow_env().env
    adopt_buffer(model, archive.unpickled("replay_buffer"))
    fields = vars(model.collector.rollout) | run["rollout"]  # version 1 has the observations in the model
    rollout = model.collector.rollout = Rollout(
        **fields | {"pending": fields["pending"] and Step(**fields["pending"])}
    )
    if not model.follow_env().restore(run["env"]):
        rollout.needs_reset = True
        if model.seed is not None:
            env.seed(model.seed + model.num_timesteps)  # not the run's first episodes again
    model.collector.use(env)
    if run["device"] == model.device.type:
        model.learner.pays = run.get("pays", archive.data.get("_capture") or None)
    if run["shares_action_space"]:  # an env that samples from it shares the model's generator
        model.action_space = env.action_space  # type: ignore[assignment]
    model.action_space.np_random.bit_generator.state = run["action_rng"]
    model.seeds_next_run = False
    set_rng_state(run["rngs"], model.device)
