"""The default replay buffer, and the bridge to any other."""

from sb3_double_dueling.replay.adapter import STOCK_BUFFERS, batches, end_episodes, samples_natively, upgrade
from sb3_double_dueling.replay.buffer import TransitionBuffer

__all__ = ["STOCK_BUFFERS", "TransitionBuffer", "batches", "end_episodes", "samples_natively", "upgrade"]
