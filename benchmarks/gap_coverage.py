"""Bias and interval coverage of measure_prediction_gap, at its defaults, where the true gap is known.

Run as: python -m benchmarks.gap_coverage
"""

import argparse
from collections.abc import Iterator

import gymnasium as gym
import numpy as np
from stable_baselines3 import DQN

from benchmarks.gap_processes import Leaky, constant, frozen_lake_q, known_model
from sb3_double_dueling import measure_prediction_gap


def leaky(true_gap: float, limit: int | None = None, **kwargs: float) -> tuple[DQN, float]:
    env = Leaky(**kwargs)
    q_values = constant(env.value() + true_gap, 0)
    return known_model(gym.wrappers.TimeLimit(env, limit) if limit else env, q_values), true_gap


def processes() -> Iterator[tuple[str, DQN, float]]:
    """Each has the same true gap in every state, so it holds for the start state too."""
    yield "Reward 1, ends with chance 0.02", *leaky(5, end_chance=0.02)
    yield "Reward 1, ends with chance 0.002, limit 500", *leaky(0, limit=500, end_chance=0.002)
    yield "Reward 1, ends with chance 0.05, limit 10", *leaky(-2, limit=10, end_chance=0.05)
    jackpot = leaky(0, end_chance=0.1, reward=100, pay_chance=0.01)
    yield "Reward 100 with chance 0.01, ends with chance 0.1", *jackpot
    table = frozen_lake_q()
    yield "FrozenLake, exact Q*, limit 100", known_model("FrozenLake-v1", table.__getitem__), 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repetitions", type=int, default=200)
    repetitions = parser.parse_args().repetitions
    print("| Process | True gap | Bias | Half-width | Coverage | Start-state coverage | Env steps |")
    print("|---|---|---|---|---|---|---|")
    for name, model, truth in processes():
        results = [measure_prediction_gap(model, seed=seed) for seed in range(repetitions)]
        errors = np.array([result.gap - truth for result in results])
        low, high = np.array([result.interval for result in results]).T
        start_low, start_high = np.array([result.start_interval for result in results]).T
        print(
            f"| {name} | {truth:g} | {errors.mean():+.3f} ± {errors.std(ddof=1) / repetitions**0.5:.3f} "
            f"| {np.mean(high - low) / 2:.2g} | {np.mean((low <= truth) & (truth <= high)):.1%} "
            f"| {np.mean((start_low <= truth) & (truth <= start_high)):.1%} "
            f"| {np.mean([result.steps for result in results]):,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
