"""A finding, and how its advice is put to each kind of model."""

import textwrap
from dataclasses import dataclass, field

from sb3_contrib import QRDQN
from stable_baselines3 import DQN

#: The key of ``overrides`` for the run's length, which is what ``learn`` takes.
LENGTH = "n_timesteps"


@dataclass(frozen=True)
class Finding:
    """One problem that ``diagnose`` found.

    :param name: A short name that stays the same between releases
    :param evidence: What was observed, in numbers
    :param cause: Why that is likely to matter
    :param advice: What to change
    :param overrides: The advice as hyperparameters, with ``n_timesteps`` for the length of the run
    """

    name: str
    evidence: str
    cause: str
    advice: str
    overrides: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        parts = [f"{self.name}: {self.evidence}", f"  {self.cause}", f"  {self.advice}"]
        return "\n".join(textwrap.fill(part, 100, subsequent_indent="  ") for part in parts)


def advise(model: DQN | QRDQN, otherwise: str = "", /, **settings: float) -> tuple[str, dict[str, float]]:
    """A finding's advice and overrides. For settings that a stock model lacks, it names our class."""
    own = {name: value for name, value in settings.items() if name == LENGTH or hasattr(model, name)}
    ours = {name: value for name, value in settings.items() if name not in own}
    sentences = [f"Set {_listed(own)}."] if own else []
    if ours:
        name = "DoubleDuelingQRDQN" if isinstance(model, QRDQN) else "DoubleDuelingDQN"
        sentences.append(f"Use {name}, which takes the same arguments, with {_listed(ours)}.")
    return " ".join([*sentences, otherwise]).strip(), own


def _listed(settings: dict[str, float]) -> str:
    return " and ".join(f"{name}={value}" for name, value in settings.items())
