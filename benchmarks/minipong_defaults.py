"""Rallies that ``DoubleDuelingDQN("CnnPolicy", "MiniPong-v0").learn()`` reaches, with nothing tuned."""

import argparse
import time

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_double_dueling import DoubleDuelingDQN

EPISODES = 50


def mean_rallies(model: DoubleDuelingDQN) -> float:
    rallies = []

    def note(local: dict, _: dict) -> None:
        if local["done"]:
            rallies.append(local["info"]["rallies"])

    evaluate_policy(model, make_vec_env("MiniPong-v0", n_envs=10, seed=1000), EPISODES, callback=note)
    return sum(rallies) / len(rallies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    for seed in parser.parse_args().seeds:
        start = time.perf_counter()
        model = DoubleDuelingDQN("CnnPolicy", "MiniPong-v0", seed=seed).learn()
        seconds = time.perf_counter() - start
        print(f"seed {seed}: {mean_rallies(model):.2f} rallies, greedy, in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
