"""SB3 lets any code set a model's attributes at any time. This turns them into checked ``Settings``."""

from typing import TYPE_CHECKING, Any

from stable_baselines3.common.buffers import ReplayBuffer

from sb3_double_dueling.sb3 import buffers, checks
from sb3_double_dueling.training.settings import RULES, Settings

if TYPE_CHECKING:
    from sb3_double_dueling.sb3.base import DoubleDuelingBase

WATCHED = (*RULES, "replay_buffer", "objective")


class Watched:
    """An attribute that marks the settings dirty when it is set. Without ``__get__``, reading is free."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __set__(self, model: "DoubleDuelingBase", value: Any) -> None:
        vars(model)[self.name], model.watcher.is_dirty = value, True


class Watcher:
    """Holds one model's settings as they were last read."""

    settings: Settings

    def __init__(self) -> None:
        self.is_dirty = True
        self._sized_buffer: ReplayBuffer | None = None

    def start(self, model: "DoubleDuelingBase") -> Settings:
        """Read the settings of a model that has no network yet."""
        self.settings, self.is_dirty, self._sized_buffer = _read(model), True, None
        return self.settings

    def current(self, model: "DoubleDuelingBase") -> Settings:
        """The settings, after checking and taking up any attribute that was set since the last call."""
        if not self.is_dirty:
            return self.settings
        before, settings = self.settings, _read(model)
        checks.check_settings(settings, model.objective, model.n_envs)
        checks.check_network(model._online_net(), settings, model.policy_class.__name__)
        model._distance()
        if settings.learning_rate != before.learning_rate:
            model._setup_lr_schedule()
        if settings.action_masking > before.action_masking:
            model.collector.rollout.needs_reset = True  # a mask in an earlier step's info is gone
        buffer = buffers.build(model) if model.replay_buffer is None else model.replay_buffer
        if buffer is not None:
            resize = settings.buffer_size != before.buffer_size and buffer is self._sized_buffer
            self._sized_buffer = model.replay_buffer = buffers.fitted(buffer, settings, resize)
        self.settings = settings
        # A subclass's own property or default hides a change, so its settings are always read again.
        self.is_dirty = not all(isinstance(getattr(type(model), name), Watched) for name in WATCHED)
        return settings


def _read(model: "DoubleDuelingBase") -> Settings:
    settings = Settings(**{name: getattr(model, name) for name in RULES})
    vars(model).update(vars(settings))
    return settings
