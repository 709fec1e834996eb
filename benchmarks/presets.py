"""Stock DQN at rl_zoo3's tuned settings, and our preset where the env has one.

Runs that are already in the results file are not repeated; delete it to start again.
"""

import argparse
import csv
import time
from importlib.resources import files
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_double_dueling.config import Config, load_config
from sb3_double_dueling.config.hyperparams import model_arguments
from sb3_double_dueling.experiments.statistics import interquartile_mean

ENVS = ("CartPole-v1", "LunarLander-v3", "Acrobot-v1", "MountainCar-v0")
CONTENDERS = {"stock": "Stock DQN, zoo settings", "preset": "Preset"}
#: The preset's tuning used seeds from 100 up.
SEEDS = (0, 1, 2, 3, 4)
EPISODES = 30
RESULTS = Path(__file__).parent / "results" / "presets.csv"
COLUMNS = ("env", "contender", "seed", "steps", "score", "seconds")


def train_and_score(config: Config, seed: int, stock: bool = False) -> tuple[float, float]:
    """The final greedy score, and the processor time that training took on one thread."""
    th.set_num_threads(1)
    env = config.make_env(seed)
    model: Any
    if stock:
        model = DQN(env=env, seed=seed, device="cpu", **model_arguments("dddqn", config.hyperparams))
    else:
        model = config.make_model(env, seed, device="cpu")
    start = time.process_time()
    model.learn(config.n_timesteps)
    seconds = time.process_time() - start
    eval_env = config.make_env(10_000 + 100 * seed, n_envs=10)
    return float(evaluate_policy(model, eval_env, EPISODES)[0]), seconds


def run(env: str, contender: str, seed: int) -> None:
    source = str(files("rl_zoo3") / "hyperparams" / "dqn.yml") if contender == "stock" else None
    config = load_config(env, source)
    if config.hyperparams.get("recipe"):  # benchmarks.generality scores the recipe
        return
    score, seconds = train_and_score(config, seed, stock=contender == "stock")
    with RESULTS.open("a", newline="") as file:
        csv.writer(file, lineterminator="\n").writerow(
            [env, contender, seed, config.n_timesteps, f"{score:.1f}", f"{seconds:.1f}"]
        )


def finished() -> dict[tuple[str, str], pd.DataFrame]:
    """The runs of each env and contender that has all its seeds."""
    groups = pd.read_csv(RESULTS).sort_values("seed").groupby(["env", "contender"])
    return {key: runs for key, runs in groups if len(runs) == len(SEEDS)}


def scores_table() -> str:
    lines = ["| Env | Agent | Steps | IQM | Each seed | Seconds |", "|---|---|---|---|---|---|"]
    groups = finished()
    for env, contender in product(ENVS, CONTENDERS):
        if (runs := groups.get((env, contender))) is not None:
            scores = ", ".join(f"{score:.0f}" for score in runs.score)
            cells = [f"{runs.steps.max():,}", f"{interquartile_mean(runs.score):.1f}", scores]
            lines.append(
                f"| {env} | {CONTENDERS[contender]} | {' | '.join(cells)} | {runs.seconds.median():.0f} |"
            )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", default=ENVS, choices=ENVS)
    parser.add_argument("--contenders", nargs="+", default=list(CONTENDERS), choices=list(CONTENDERS))
    args = parser.parse_args()
    if not RESULTS.exists():
        RESULTS.parent.mkdir(exist_ok=True)
        RESULTS.write_text(",".join(COLUMNS) + "\n")
    done = set(pd.read_csv(RESULTS)[["env", "contender", "seed"]].itertuples(index=False, name=None))
    for job in product(args.envs, args.contenders, SEEDS):
        if job not in done:
            run(*job)
    print(scores_table())


if __name__ == "__main__":
    main()
