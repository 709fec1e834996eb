"""Ways to run the one update and the one greedy choice: eagerly, compiled, or as a CUDA graph."""

from sb3_double_dueling.acceleration.engine import Engine, pays_to_capture
from sb3_double_dueling.acceleration.runner import EagerFallbackWarning, learning

__all__ = ["EagerFallbackWarning", "Engine", "learning", "pays_to_capture"]
