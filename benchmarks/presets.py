"""The presets beside stock DQN at rl_zoo3's settings, on seeds that no tuning saw.

Runs that are already in the results file are not repeated; delete it to start again.
"""

import argparse
import csv
import time
from importlib.resources import files
from pathlib import Path
from typing import Any

import pandas as pd
import torch as th
from scipy.stats import trim_mean
from stable_baselines3 import DQN
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

from sb3_double_dueling.experiments.config import Config, load_config
from sb3_double_dueling.experiments.hyperparams import model_arguments

ENVS = ("CartPole-v1", "LunarLander-v3", "Acrobot-v1", "MountainCar-v0")
CONTENDERS = {
    "stock": "Stock DQN, zoo settings",
    "tuning": "Preset, Double and dueling off",
    "preset": "Preset",
}
#: Tuning used seeds from 100 up.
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
    if isinstance(eval_env, VecNormalize):
        sync_envs_normalization(env, eval_env)
        eval_env.training = False
    return float(evaluate_policy(model, eval_env, EPISODES)[0]), seconds


def run(env: str, contender: str, seed: int) -> None:
    source = str(files("rl_zoo3") / "hyperparams" / "dqn.yml") if contender == "stock" else None
    config = load_config(
        env, source, overrides={"double": False, "dueling": False} if contender == "tuning" else {}
    )
    score, seconds = train_and_score(config, seed, stock=contender == "stock")
    with RESULTS.open("a", newline="") as file:
        csv.writer(file, lineterminator="\n").writerow(
            [env, contender, seed, config.n_timesteps, f"{score:.1f}", f"{seconds:.1f}"]
        )


def table() -> str:
    lines = ["| Env | Agent | Steps | IQM | Each seed | Seconds |", "|---|---|---|---|---|---|"]
    groups = dict(iter(pd.read_csv(RESULTS).sort_values("seed").groupby(["env", "contender"])))
    for env in ENVS:
        for contender, name in CONTENDERS.items():
            if (runs := groups.get((env, contender))) is not None and len(runs) == len(SEEDS):
                scores = ", ".join(f"{score:.0f}" for score in runs.score)
                cells = [f"{runs.steps.max():,}", f"{trim_mean(runs.score, 0.25):.0f}", scores]
                lines.append(f"| {env} | {name} | {' | '.join(cells)} | {runs.seconds.median():.0f} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", default=ENVS, choices=ENVS)
    parser.add_argument("--contenders", nargs="+", default=list(CONTENDERS), choices=list(CONTENDERS))
    args = parser.parse_args()
    if not RESULTS.exists():
        RESULTS.parent.mkdir(exist_ok=True)
        RESULTS.write_text(",".join(COLUMNS) + "\n")
    for env in args.envs:
        for contender in args.contenders:
            for seed in SEEDS:
                if (
                    not (pd.read_csv(RESULTS)[["env", "contender", "seed"]] == [env, contender, seed])
                    .all(axis=1)
                    .any()
                ):
                    run(env, contender, seed)
    print(table())


if __name__ == "__main__":
    main()
