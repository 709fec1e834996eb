"""Opening a saved model without knowing its class."""

import torch as th
from stable_baselines3.common.type_aliases import GymEnv

from sb3_double_dueling.common.files import PathOrFile
from sb3_double_dueling.dqn import DoubleDuelingDQN
from sb3_double_dueling.qrdqn import DoubleDuelingQRDQN
from sb3_double_dueling.sb3.archive import opened


def load_model(
    path: PathOrFile, env: GymEnv | str | None = None, device: th.device | str = "auto"
) -> DoubleDuelingDQN | DoubleDuelingQRDQN:
    """Load any DQN or QR-DQN file, stock or not, as a ``DoubleDuelingDQN`` or ``DoubleDuelingQRDQN``.

    :param path: A saved model or a checkpoint.
    :param env: The env to continue training on. A model that only predicts needs none.
    :param device: The device to load the networks on.
    """
    with opened(path, ".zip", "a saved model") as archive:
        cls = DoubleDuelingQRDQN if archive.has_quantiles else DoubleDuelingDQN
    return cls.load(path, env, device)
