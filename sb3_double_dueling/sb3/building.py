"""From a model's arguments to its policy and its replay buffer, and keeping the buffer in step with them."""

import warnings
from typing import TYPE_CHECKING, Any

from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import ConstantSchedule
from stable_baselines3.her import HerReplayBuffer

from sb3_double_dueling.policies import COUNTERPARTS, ValuePolicy
from sb3_double_dueling.replay import TransitionBuffer, samples_natively, upgrade
from sb3_double_dueling.sb3.archive import Unreadable
from sb3_double_dueling.sb3.checks import NETWORK_SETTINGS, check_policy
from sb3_double_dueling.training.settings import Settings

if TYPE_CHECKING:
    from sb3_double_dueling.sb3.base import DoubleDuelingBase


def copy_containers(value: Any) -> Any:
    """SB3 writes into the dicts and lists that it is given."""
    if isinstance(value, dict):
        return {key: copy_containers(part) for key, part in value.items()}
    return list(value) if type(value) is list else value


def build_policy(model: "DoubleDuelingBase") -> BasePolicy:
    if not (model.dueling or model.noisy):
        model.policy_class = COUNTERPARTS.get(model.policy_class, model.policy_class)
    options = copy_containers(model.policy_kwargs)
    check_policy(model.policy_class, options, model.observation_space, model.action_space)
    if issubclass(model.policy_class, ValuePolicy):
        asked = {name: True for name in NETWORK_SETTINGS if getattr(model, name)}
        options = {"dueling": False, "noisy": False} | asked | options
    else:
        options.pop("match_parameters", None)  # it concerns our dueling head alone
    rate = ConstantSchedule(0.0) if isinstance(model.learning_rate, Unreadable) else model.lr_schedule
    policy = model.policy_class(model.observation_space, model.action_space, rate, **options).to(model.device)
    policy.set_training_mode(False)
    return policy


def build_buffer(model: "DoubleDuelingBase") -> ReplayBuffer | None:
    """None where it cannot be built yet, so that the model can still play."""
    cls, options = model.replay_buffer_class or TransitionBuffer, dict(model.replay_buffer_kwargs)
    if isinstance(cls, Unreadable) or (issubclass(cls, HerReplayBuffer) and model.env is None):
        return None
    if issubclass(cls, TransitionBuffer) and {"n_steps", "gamma"} & set(options):
        raise ValueError("Pass n_steps and gamma to the model, not in replay_buffer_kwargs.")
    if model.n_steps > 1 and not issubclass(cls, TransitionBuffer | NStepReplayBuffer):
        warnings.warn(f"A {cls.__name__} makes its own returns, so n_steps is ignored.", stacklevel=2)
    options |= {"env": model.env} if issubclass(cls, HerReplayBuffer) else {}
    options |= {"n_envs": model.n_envs, "optimize_memory_usage": model.optimize_memory_usage}
    return cls(model.buffer_size, model.observation_space, model.action_space, device=model.device, **options)


def fitted_buffer(buffer: ReplayBuffer, settings: Settings, resize: bool) -> ReplayBuffer:
    """``buffer``, or a copy of the new size, if it can do what the settings ask."""
    for name in ("prioritized_replay", "action_masking"):
        if getattr(settings, name) and not samples_natively(buffer):
            raise ValueError(
                f"{name}=True needs the default buffer's sampling, which {type(buffer).__name__} "
                "replaces. Leave out one of the two."
            )
    if resize and type(buffer) is not TransitionBuffer:
        raise ValueError(
            f"A {type(buffer).__name__} cannot change its size. Use load(path, buffer_size=...)."
        )
    return direct_buffer(upgrade(buffer, settings.buffer_size) if resize else buffer, settings)


def direct_buffer(buffer: Any, settings: Settings) -> ReplayBuffer:
    """Set how the buffer samples. Another model may share it, so this is done before each use."""
    if isinstance(buffer, TransitionBuffer):
        buffer.n_steps, buffer.gamma, buffer.use_masks = (
            settings.n_steps,
            settings.gamma,
            settings.action_masking,
        )
        if settings.prioritized_replay:
            buffer.prioritize(settings.priority_alpha)
    elif isinstance(buffer, NStepReplayBuffer):
        buffer.n_steps, buffer.gamma = (
            settings.n_steps if settings.n_steps > 1 else buffer.n_steps,
            settings.gamma,
        )
    return buffer
