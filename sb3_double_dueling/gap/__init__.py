"""The prediction gap: what a Q-learner predicts, minus what its greedy policy then earns."""

from sb3_double_dueling.gap.callback import PredictionGapCallback
from sb3_double_dueling.gap.measure import measure_prediction_gap
from sb3_double_dueling.gap.result import GapResult

__all__ = ["GapResult", "PredictionGapCallback", "measure_prediction_gap"]
