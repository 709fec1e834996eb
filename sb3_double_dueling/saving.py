"""Saving and loading models, replay buffers and checkpoints."""

import inspect
import io
import json
import pickle
import warnings
from collections.abc import Iterable
from copy import deepcopy
from typing import IO, Any, ClassVar, TypeVar

import cloudpickle
import torch as th
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.save_util import json_to_data
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.her import HerReplayBuffer

from sb3_double_dueling import env_state
from sb3_double_dueling.archive import Contents, add_entries, reading
from sb3_double_dueling.collecting import Collecting, Rollout, Step
from sb3_double_dueling.common.files import PathOrFile, open_to_load, open_to_save
from sb3_double_dueling.common.rng import get_rng_state, set_rng_state
from sb3_double_dueling.common.suggestions import check_names
from sb3_double_dueling.options import env_from_id
from sb3_double_dueling.replay import STOCK_BUFFERS, TransitionBuffer, end_episodes, upgrade

SelfModel = TypeVar("SelfModel", bound="Saving")

#: Attributes that are rebuilt on loading, or that only a checkpoint keeps.
_DERIVED = [
    "_engine",
    "_stepper",
    "_rollout",
    "_env_fingerprint",
    "_policy_is_greedy",
    "_settings",
    "_unreported",
    "_counts_at_setup",
]


class Saving(Collecting):
    """The part of :class:`~sb3_double_dueling.base.DoubleDuelingBase` that reads and writes files."""

    _has_quantiles: ClassVar[bool]

    def _decide_on_capture(self) -> None:
        """Choose between eager and captured code for the rest of the run."""
        raise NotImplementedError

    def _excluded_save_params(self) -> list[str]:
        return super()._excluded_save_params() + _DERIVED

    def _write(self, file: IO[bytes], entries: dict[str, Any], *selection: Iterable[str] | None) -> None:
        if not file.readable() or not file.seekable():  # adding to a zip means reading it
            whole = io.BytesIO()
            self._write(whole, entries, *selection)
            file.write(whole.getbuffer())
            return
        super().save(file, *selection)  # type: ignore[arg-type]
        add_entries(file, entries)

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save the model. An older file stays whole until the new one is.

        :param path: An open file, or a name, to which ".zip" is added unless it ends so.
        :param exclude: Attributes to leave out.
        :param include: Attributes to save that are left out by default.
        """
        with open_to_save(path, ".zip") as file:
            self._write(file, {}, exclude, include)

    @classmethod
    def load(
        cls: type[SelfModel],
        path: PathOrFile,
        env: GymEnv | str | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> SelfModel:
        """Load a model. A file of the stock class loads as it was trained: neither Double nor dueling.

        :param path: The file.
        :param env: The env to go on with. A model that only predicts needs none.
        :param device: Where the networks go, wherever they were.
        :param custom_objects: Replacements for saved attributes that cannot be unpickled.
        :param print_system_info: Whether to print the versions that wrote the file, and these.
        :param force_reset: Whether to reset the env before training.
        :param kwargs: Settings to change, such as ``gamma=0.9`` or ``double=True``.
        """
        with open_to_load(path, ".zip") as file, reading(path, "a saved model"):
            contents = Contents(file, path)
            if contents.has_quantiles != cls._has_quantiles:
                other = "DoubleDuelingQRDQN" if contents.has_quantiles else "DoubleDuelingDQN"
                raise ValueError(f"{path} holds another kind of model. Load it with {other}.load().")
            parameters = [inspect.signature(owner.__init__).parameters for owner in cls.__mro__ if kwargs]  # type: ignore[misc]
            check_names(kwargs, set(contents.data).union(*parameters) - {"policy"}, "setting")
            for name in ("dueling", "noisy"):
                saved = contents.data.get(name, False)
                if kwargs.get(name, saved) != saved:
                    raise ValueError(
                        f"{path} was trained with {name}={saved}, and its weights fit no other net."
                    )
            if "stats_window_size" in kwargs:
                kwargs["_stats_window_size"] = kwargs.pop("stats_window_size")
            if contents.is_stock:
                kwargs = _stock_settings(contents.data) | kwargs
            env = env_from_id(env) if isinstance(env, str) else env
            return super().load(file, env, device, custom_objects, print_system_info, force_reset, **kwargs)

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Load weights and optimizer state from a file, or from a dict, which is left as it is."""
        if isinstance(load_path_or_dict, dict):
            # The optimizer would adopt the caller's tensors, and go on to change them.
            params = {
                name: deepcopy(part) if "optimizer" in name else part
                for name, part in load_path_or_dict.items()
            }
            super().set_parameters(params, exact_match, device)
        else:
            with open_to_load(load_path_or_dict, ".zip") as file:
                super().set_parameters(file, exact_match, device)

    def save_replay_buffer(self, path: PathOrFile) -> None:
        """Pickle the replay buffer. An older file stays whole until the new one is.

        :param path: An open file, or a name, to which ".pkl" is added unless it ends so.
        """
        with open_to_save(path, ".pkl") as file:
            cloudpickle.dump(self.replay_buffer, file)

    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True) -> None:
        """Load a buffer of ours or of SB3's. It takes this model's ``n_steps``, ``gamma`` and size.

        :param path: The file.
        :param truncate_last_traj: Whether the next step starts a new episode, as it does after a reset.
        """
        with open_to_load(path, ".pkl") as file, reading(path, "a saved replay buffer"):
            if file.read(1) != pickle.PROTO:  # some text would pass for the oldest kind of pickle
                raise pickle.UnpicklingError("it is no pickle")
            file.seek(-1, io.SEEK_CUR)
            buffer = pickle.load(file)
        if not isinstance(buffer, BaseBuffer):
            raise ValueError(f"{path} holds a {type(buffer).__name__}, not a replay buffer. Check the path.")
        for name in ("n_envs", "observation_space", "action_space"):
            if getattr(buffer, name) != getattr(self, name):
                raise ValueError(
                    f"{path} was filled with {name}={getattr(buffer, name)}, and this model has "
                    f"{getattr(self, name)}. Load it into a model whose env is like the one that filled it."
                )
        if self.action_masking and getattr(buffer, "next_masks", None) is None and buffer.size():
            raise ValueError(f"{path} holds no action masks. Fill a buffer with action_masking=True.")
        self._adopt(buffer)
        if truncate_last_traj:
            end_episodes(self.replay_buffer)

    def _adopt(self, buffer: Any) -> None:
        if (
            type(buffer) in (*STOCK_BUFFERS, TransitionBuffer)
            and type(self.replay_buffer) is TransitionBuffer
        ):
            self.buffer_size = max(self.buffer_size, buffer.size() * self.n_envs)  # drop nothing
            if type(buffer) in STOCK_BUFFERS or buffer.buffer_size != max(self.buffer_size // self.n_envs, 1):
                buffer = upgrade(buffer, self.buffer_size)
        buffer.device = self.device
        if isinstance(buffer, HerReplayBuffer):
            if self.env is None:
                raise ValueError("A HerReplayBuffer needs the env. Pass one to load(), or call set_env().")
            buffer.set_env(self.env)
        self.replay_buffer = buffer
        self._apply_settings()

    def save_checkpoint(self, path: PathOrFile) -> None:
        """Save all that the run needs to go on. Any callback may call this, at any step.

        :param path: An open file, or a name, to which ".ckpt" is added unless it ends so.
        """
        if self.env is None:
            raise ValueError("A model with no env has no run to checkpoint. Use save().")
        rollout = self._rollout
        run = {
            "rollout": {
                "steps": rollout.steps,
                "episodes": rollout.episodes,
                "pending": rollout.pending and rollout.pending._asdict(),
                "needs_reset": rollout.needs_reset or self._env_was_used(),
            },
            "env": env_state.capture(self.env),
            "rngs": get_rng_state(self.device),
            "device": self.device.type,
            "shares_action_space": self.action_space is self.env.action_space,
            "action_rng": self.action_space.np_random.bit_generator.state,
        }
        with open_to_save(path, ".ckpt") as file:
            self._write(file, {"run": run, "replay_buffer": self.replay_buffer})

    @classmethod
    def load_checkpoint(
        cls: type[SelfModel],
        path: PathOrFile,
        env: GymEnv | str,
        device: th.device | str = "auto",
        **kwargs: Any,
    ) -> SelfModel:
        """Load a run, ready for :meth:`resume`. This sets the env's state and the global generators'.

        :param path: A file that :meth:`save_checkpoint` wrote.
        :param env: An env built like the run's, or its id.
        :param device: Where the networks go, wherever they were.
        :param kwargs: Settings to change, as for :meth:`load`.
        """
        with open_to_load(path, ".ckpt") as file, reading(path, "a checkpoint"):
            contents = Contents(file, path)
            if not contents.is_checkpoint:
                raise ValueError(f"{path} is a saved model, not a checkpoint. Open it with load().")
            model = cls.load(file, env, device, force_reset=False, **kwargs)
            if model.n_envs != contents.data["n_envs"]:
                raise ValueError(
                    f"This run has {contents.data['n_envs']} envs, not {model.n_envs}. Pass as many."
                )
            run, buffer = contents.entry("run"), contents.entry("replay_buffer")
        model._adopt(buffer)
        pending = run["rollout"].pop("pending")
        model._rollout = Rollout(**run["rollout"], pending=pending and Step(**pending))
        if not env_state.restore(model.env, run["env"]):
            model._rollout.needs_reset = True
            if model.seed is not None:
                model.env.seed(model.seed + model.num_timesteps)  # not the run's first episodes again
            if run["env"]["dumps"] is not None:
                warnings.warn(
                    f"The env is built differently from the one in {path}, so it starts a new episode.",
                    stacklevel=2,
                )
        if "compile" in kwargs or run["device"] != model.device.type:
            model._decide_on_capture()
        if run["shares_action_space"]:  # an env that samples from it shares the model's generator
            model.action_space = model.env.action_space  # type: ignore[assignment]
        model.action_space.np_random.bit_generator.state = run["action_rng"]
        set_rng_state(run["rngs"], model.device)
        return model


def _stock_settings(data: dict[str, Any]) -> dict[str, Any]:
    """The settings under which a stock model trains on as it would have."""
    settings: dict[str, Any] = {"double": False, "dueling": False, "exploration_schedule": None}
    # SB3 saves the class and the arguments that it chose itself, which then override n_steps and gamma.
    if (data.get("replay_buffer_class") or {}).get("__module__") == "stable_baselines3.common.buffers":
        options = json_to_data(json.dumps({"options": data["replay_buffer_kwargs"]}))["options"]
        options.pop("gamma", None)
        n_steps = options.pop("n_steps", 1)
        settings |= {"replay_buffer_class": None, "replay_buffer_kwargs": options, "n_steps": n_steps}
    return settings
