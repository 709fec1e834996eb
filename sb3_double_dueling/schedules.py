"""Exploration schedules."""

import math
from dataclasses import dataclass

from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import LinearSchedule


@dataclass(frozen=True)
class ExponentialSchedule:
    """Epsilon = end + (start - end) * exp(-step / decay_steps), however long the run is.

    :param start: Epsilon at step 0.
    :param end: The value that it approaches.
    :param decay_steps: Env steps in which the distance to ``end`` shrinks by a factor of e.
    """

    start: float
    end: float
    decay_steps: float

    def __post_init__(self) -> None:
        if not (0 <= self.start <= 1 and 0 <= self.end <= 1 and self.decay_steps > 0):
            raise ValueError(f"{self} needs start and end between 0 and 1, and decay_steps above 0.")

    def at_step(self, step: int) -> float:
        """Epsilon after ``step`` env steps."""
        return self.end + (self.start - self.end) * math.exp(-step / self.decay_steps)


def progress_remaining(step: int, total: int) -> float:
    """Never below 0: the last rollout may run past the end, where a linear rate would turn negative."""
    return max(1.0 - step / (total or 1), 0.0)


def epsilon_at(schedule: Schedule | ExponentialSchedule, step: int, remaining: float) -> float:
    """The chance of a random action at this step, with this share of the run to go."""
    return schedule.at_step(step) if isinstance(schedule, ExponentialSchedule) else schedule(remaining)


class DefaultExploration(LinearSchedule):
    """Marks a schedule as made from the ``exploration_*`` settings, to be made anew when they change."""
