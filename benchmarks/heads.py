"""The default dueling head beside the stock net and the parameter-matched head, on narrow nets."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from sb3_contrib import QRDQN
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv, IdentityEnv
from stable_baselines3.common.monitor import Monitor

from sb3_double_dueling import DoubleDuelingDQN, DoubleDuelingQRDQN
from sb3_double_dueling.experiments.statistics import mean_interval

EPISODES = 50
#: The default head was chosen on seeds below this.
FIRST_SEED = 200


def play(model: Any, env: gym.Env, outcome: Callable[[dict[str, Any]], float]) -> float:
    """The greedy policy's mean outcome, which is read from each episode's last info."""
    env, outcomes = Monitor(env), []
    for seed in range(EPISODES):
        (obs, info), done = env.reset(seed=1_000 + seed), False
        while not done:
            obs, _, *ends, info = env.step(int(model.predict(obs, deterministic=True)[0]))
            done = any(ends)
        outcomes.append(outcome(info))
    return float(np.mean(outcomes))


def bit_flipping(ours: bool, options: dict[str, Any], seed: int) -> float:
    model = (DoubleDuelingDQN if ours else DQN)(
        "MultiInputPolicy",
        BitFlippingEnv(10),
        learning_rate=1e-3,
        buffer_size=10_000,
        train_freq=1,
        target_update_interval=500,
        exploration_final_eps=0.02,
        replay_buffer_class=HerReplayBuffer,
        replay_buffer_kwargs={"n_sampled_goal": 5},
        policy_kwargs=options,
        seed=seed,
    )
    return play(model.learn(2_000), BitFlippingEnv(10), lambda info: 100 * info["is_success"])


def identity(ours: bool, options: dict[str, Any], seed: int) -> float:
    model = (DoubleDuelingQRDQN if ours else QRDQN)(
        "MlpPolicy",
        IdentityEnv(4, ep_length=10),
        learning_rate=3e-4,
        gamma=0.4,
        target_update_interval=10,
        train_freq=2,
        policy_kwargs={"n_quantiles": 25, "net_arch": [32]} | options,
        seed=seed,
    )
    return play(model.learn(500), IdentityEnv(4, ep_length=10), lambda info: 10 * info["episode"]["r"])


TASKS = {
    "HER, 10-bit flipping, [64, 64]": (bit_flipping, 24),
    "QR-DQN, IdentityEnv(4), [32]": (identity, 100),
}
HEADS = {"Stock": (False, {}), "Default": (True, {}), "Matched": (True, {"match_parameters": True})}


def main() -> None:
    th.set_num_threads(1)
    print(f"| Success, % | Seeds | {' | '.join(HEADS)} |\n|---|---|---|---|---|")
    for name, (task, n_seeds) in TASKS.items():
        seeds = range(FIRST_SEED, FIRST_SEED + n_seeds)
        scores = [[task(ours, dict(options), seed) for seed in seeds] for ours, options in HEADS.values()]
        cells = ["{:.0f} ({:.0f} to {:.0f})".format(*mean_interval(np.array(each))) for each in scores]
        print(f"| {name} | {n_seeds} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
