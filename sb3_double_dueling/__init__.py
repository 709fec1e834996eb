"""Double and Dueling DQN for Stable-Baselines3."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sb3_double_dueling import envs  # registers the env ids

if TYPE_CHECKING:
    from sb3_double_dueling import td
    from sb3_double_dueling.agent import Agent
    from sb3_double_dueling.checkpoint import RollingCheckpointCallback
    from sb3_double_dueling.dqn import DoubleDuelingDQN
    from sb3_double_dueling.evaluation.diagnosis import diagnose
    from sb3_double_dueling.evaluation.score import evaluate
    from sb3_double_dueling.experiments.comparison import ablate, compare
    from sb3_double_dueling.experiments.tuning.tuner import tune
    from sb3_double_dueling.extractors import SmallCNN
    from sb3_double_dueling.gap.callback import PredictionGapCallback
    from sb3_double_dueling.gap.measure import measure_prediction_gap
    from sb3_double_dueling.qrdqn import DoubleDuelingQRDQN
    from sb3_double_dueling.sb3.loading import load_model
    from sb3_double_dueling.schedules import ExponentialSchedule

__version__ = "0.1.0"

# Imported on first use, so that env workers and `--help` do not wait for torch.
_HOMES = {
    "Agent": "agent",
    "DoubleDuelingDQN": "dqn",
    "DoubleDuelingQRDQN": "qrdqn",
    "ExponentialSchedule": "schedules",
    "PredictionGapCallback": "gap.callback",
    "RollingCheckpointCallback": "checkpoint",
    "SmallCNN": "extractors",
    "ablate": "experiments.comparison",
    "compare": "experiments.comparison",
    "diagnose": "evaluation.diagnosis",
    "evaluate": "evaluation.score",
    "load_model": "sb3.loading",
    "measure_prediction_gap": "gap.measure",
    "tune": "experiments.tuning.tuner",
}

__all__ = [
    "Agent",
    "DoubleDuelingDQN",
    "DoubleDuelingQRDQN",
    "ExponentialSchedule",
    "PredictionGapCallback",
    "RollingCheckpointCallback",
    "SmallCNN",
    "ablate",
    "compare",
    "diagnose",
    "envs",
    "evaluate",
    "load_model",
    "measure_prediction_gap",
    "td",
    "tune",
]


def __getattr__(name: str) -> Any:
    if name == "td":
        return import_module(f"{__name__}.td")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
