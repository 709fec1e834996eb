"""A model's replay buffer: building it, reading one from a file, and keeping it in step with the settings."""

import io
import pickle
import warnings

from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.her import HerReplayBuffer

from sb3_double_dueling.common.files import PathOrFile, open_to_load
from sb3_double_dueling.replay import STOCK_BUFFERS, TransitionBuffer, samples_natively, upgrade
from sb3_double_dueling.sb3.archive import Unreadable, reading
from sb3_double_dueling.training.settings import Settings


def build(model: OffPolicyAlgorithm) -> ReplayBuffer | None:
    """The buffer that SB3's arguments ask for. None if it cannot be built yet: the model can still play."""
    cls, options = model.replay_buffer_class or TransitionBuffer, dict(model.replay_buffer_kwargs)
    if isinstance(cls, Unreadable) or (issubclass(cls, HerReplayBuffer) and model.env is None):
        return None
    if issubclass(cls, TransitionBuffer) and {"n_steps", "gamma"} & set(options):
        raise ValueError("Pass n_steps and gamma to the model, not in replay_buffer_kwargs.")
    if model.n_steps > 1 and not issubclass(cls, TransitionBuffer | NStepReplayBuffer):
        warnings.warn(f"A {cls.__name__} computes its own returns, so n_steps is ignored.", stacklevel=2)
    options |= {"env": model.env} if issubclass(cls, HerReplayBuffer) else {}
    options |= {"n_envs": model.n_envs, "optimize_memory_usage": model.optimize_memory_usage}
    return cls(model.buffer_size, model.observation_space, model.action_space, device=model.device, **options)


def fitted(buffer: ReplayBuffer, settings: Settings, resize: bool) -> ReplayBuffer:
    """``buffer``, or a copy of the new size, if it can do what the settings ask."""
    kind = type(buffer).__name__
    for name in ("prioritized_replay", "action_masking", "cut_returns"):
        if getattr(settings, name) and not samples_natively(buffer):
            raise ValueError(
                f"{name}=True needs the default buffer's sampling, which {kind} replaces. "
                "Leave out one of the two."
            )
    if resize and type(buffer) is not TransitionBuffer:
        raise ValueError(f"A {kind} cannot change its size. Use load(path, buffer_size=...).")
    buffer = upgrade(buffer, settings.buffer_size) if resize else buffer
    direct(buffer, settings)
    return buffer


def direct(buffer: ReplayBuffer, settings: Settings) -> None:
    """Set how the buffer samples. Another model may share it, so this is done before each use."""
    if isinstance(buffer, TransitionBuffer):
        buffer.n_steps, buffer.gamma = settings.n_steps, settings.gamma
        buffer.use_masks = settings.action_masking
        if settings.prioritized_replay:
            buffer.prioritize(settings.priority_alpha)
    elif isinstance(buffer, NStepReplayBuffer):
        buffer.gamma = settings.gamma
        if settings.n_steps > 1:
            buffer.n_steps = settings.n_steps


def read(path: PathOrFile, model: OffPolicyAlgorithm) -> ReplayBuffer:
    """The buffer in a file, if it suits the model."""
    with open_to_load(path, ".pkl") as file, reading(path, "a saved replay buffer"):
        if file.read(1) != pickle.PROTO:  # some text would pass for the oldest kind of pickle
            raise pickle.UnpicklingError("it is not a pickle")
        file.seek(-1, io.SEEK_CUR)
        buffer = pickle.load(file)
    if not isinstance(buffer, ReplayBuffer):
        raise ValueError(f"{path} holds a {type(buffer).__name__}, not a replay buffer. Check the path.")
    for name in ("n_envs", "observation_space", "action_space"):
        if getattr(buffer, name) != getattr(model, name):
            raise ValueError(
                f"{path} was filled with {name}={getattr(buffer, name)}, and this model has "
                f"{getattr(model, name)}. Load it into a model whose env is like the one that filled it."
            )
    return buffer


def check_masks(buffer: ReplayBuffer, name: object) -> None:
    """Refuse transitions from which a masked model would learn the values of illegal actions."""
    if buffer.size() and getattr(buffer, "next_masks", None) is None:
        raise ValueError(f"{name} holds no action masks. Collect with them, or call set_next_masks().")


def adopt(buffer: ReplayBuffer, model: OffPolicyAlgorithm) -> None:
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
