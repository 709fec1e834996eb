"""Updates from a replay buffer."""

from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_double_dueling.replay import TransitionBuffer, batches
from sb3_double_dueling.training.learner import Learner


def replay(
    learner: Learner,
    buffer: ReplayBuffer,
    count: int,
    batch_size: int,
    gamma: float,
    beta: float | None = None,
    normalizer: VecNormalize | None = None,
) -> None:
    """Take ``count`` gradient steps.

    :param beta: The exponent on the importance weights. None samples uniformly.
    """
    if beta is None:
        for batch in batches(buffer, count, batch_size, gamma, normalizer):
            learner.update(batch)
        return
    assert isinstance(buffer, TransitionBuffer) and buffer.sampler is not None
    for _ in range(count):
        batch, slots = buffer.prioritized_batch(batch_size, beta, normalizer)
        buffer.sampler.update(slots, learner.update(batch).tolist())
