"""The prediction gap: what a Q-learner predicts, minus what its greedy policy then earns."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sb3_double_dueling.gap.result import GapResult

if TYPE_CHECKING:
    from sb3_double_dueling.gap.callback import PredictionGapCallback
    from sb3_double_dueling.gap.measure import measure_prediction_gap

__all__ = ["GapResult", "PredictionGapCallback", "measure_prediction_gap"]

# Imported on first use, so that reports can be drawn without torch.
_HOMES = {"PredictionGapCallback": "callback", "measure_prediction_gap": "measure"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
