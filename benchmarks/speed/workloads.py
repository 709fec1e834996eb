"""The settings that are timed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize
from torch import nn

from sb3_double_dueling import SmallCNN
from sb3_double_dueling.envs import make_env


@dataclass(frozen=True)
class Workload:
    """
    :param env: An id, or a function that makes the env.
    :param steps: Env steps in each timed round.
    :param settings: Arguments that every SB3-style contender gets.
    :param options: Arguments that only ours has. The others run without that feature.
    :param quantiles: Whether the contenders are QR-DQNs.
    """

    env: str | Callable[[], gym.Env]
    steps: int
    policy: str = "MlpPolicy"
    settings: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    n_envs: int = 1
    wrap: Callable[[VecEnv], VecEnv] = lambda env: env
    quantiles: bool = False

    def make_one(self) -> gym.Env:
        return make_env(self.env) if isinstance(self.env, str) else self.env()

    def make_env(self) -> VecEnv:
        return self.wrap(make_vec_env(self.make_one, self.n_envs, seed=0))


def pong() -> gym.Env:
    return AtariWrapper(make_env("PongNoFrameskip-v4"))


def masked_cartpole() -> gym.Env:
    return ActionMasker(gym.make("CartPole-v1"), lambda _: np.ones(2, bool))


WIDE_NET = {"policy_kwargs": {"net_arch": [256, 256]}}
MAIN = {
    "cartpole-default": Workload("CartPole-v1", 2000),
    "cartpole-zoo": Workload(
        "CartPole-v1",
        1024,
        settings=WIDE_NET | {"batch_size": 64, "train_freq": 256, "gradient_steps": 128},
    ),
    "lunar-zoo": Workload(
        "LunarLander-v3", 300, settings=WIDE_NET | {"batch_size": 128, "gradient_steps": 4}
    ),
    "minipong": Workload("MiniPong-v0", 300, policy="CnnPolicy"),
    "atari": Workload(pong, 60, "CnnPolicy", wrap=lambda env: VecFrameStack(env, 4)),
}

SMALL_CNN = {"policy_kwargs": {"features_extractor_class": SmallCNN, "net_arch": []}}
WIDE = {
    "4 envs": Workload("CartPole-v1", 3200, n_envs=4),
    "16 envs": Workload("CartPole-v1", 6400, n_envs=16),
    "VecNormalize": Workload("CartPole-v1", 800, wrap=VecNormalize),
    "Discrete observations": Workload("FrozenLake-v1", 800),
    "Dict observations": Workload(lambda: BitFlippingEnv(8), 800, policy="MultiInputPolicy"),
    "4 x 128 units, GELU": Workload(
        "CartPole-v1", 800, settings={"policy_kwargs": {"net_arch": [128] * 4, "activation_fn": nn.GELU}}
    ),
    "MinAtar Breakout": Workload("MinAtar/Breakout-v1", 400, policy="CnnPolicy", settings=SMALL_CNN),
    "3-step returns": Workload("CartPole-v1", 800, settings={"n_steps": 3}),
    "priorities": Workload("CartPole-v1", 800, options={"prioritized_replay": True}),
    "noisy layers": Workload("CartPole-v1", 800, options={"noisy": True}),
    "action masks": Workload(masked_cartpole, 800, options={"action_masking": True}),
    "QR-DQN, 10 quantiles": Workload(
        "CartPole-v1", 800, settings={"policy_kwargs": {"n_quantiles": 10}}, quantiles=True
    ),
    "QR-DQN, 200 quantiles": Workload("CartPole-v1", 200, quantiles=True),
}
