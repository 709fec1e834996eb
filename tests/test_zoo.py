import re
import shutil
import sys

import gymnasium as gym
import numpy as np
import optuna
import pytest
import rl_zoo3
import yaml
from rl_zoo3.train import train
from stable_baselines3.common import callbacks, evaluation

from sb3_double_dueling import DoubleDuelingDQN, DoubleDuelingQRDQN, zoo
from sb3_double_dueling.cli import main
from sb3_double_dueling.config import load_config
from sb3_double_dueling.presets import PRESETS

QUICK = [
    "-n",
    "64",
    "--eval-freq",
    "-1",
    "--seed",
    "0",
    "--hyperparams",
    "learning_starts:48",
    "buffer_size:99",
]


@pytest.fixture(autouse=True)
def in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("algo", "model_class", "env_id"),
    [
        ("dddqn", DoubleDuelingDQN, "MiniPong-v0"),
        ("ddqrdqn", DoubleDuelingQRDQN, "MinAtar/Breakout-v1"),
        ("dddqn", DoubleDuelingDQN, "FrozenLake-v1"),
        ("dddqn", DoubleDuelingDQN, "Blackjack-v1"),
    ],
)
def test_train_uses_our_class_and_preset_and_enjoy_plays_it(algo, model_class, env_id, tmp_path, capsys):
    assert main(["zoo", "train", "--algo", algo, "--env", env_id, *QUICK]) == 0
    model = model_class.load(next(tmp_path.glob(f"logs/{algo}/*/*.zip")))
    assert (model.double, model.dueling, model.num_timesteps) == (True, True, 64)
    rate = load_config(env_id, algo=algo).resolved().hyperparams["learning_rate"]
    assert model.lr_schedule(1) == float(str(rate).removeprefix("lin_"))

    assert (
        main(["zoo", "enjoy", "--algo", algo, "--env", env_id, "-f", "logs", "--no-render", "-n", "400"]) == 0
    )
    assert re.search(r"\d+ Episodes\nMean reward", capsys.readouterr().out)


def test_a_file_may_name_schedules_and_classes(tmp_path):
    (tmp_path / "mine.yml").write_text(
        "n_timesteps: 64\nlearning_rate: LinearSchedule(0.5, 0.25, 1.0)\n"
        "exploration_schedule: ExponentialSchedule(1.0, 0.5, 10)\npolicy_kwargs: {activation_fn: nn.Tanh}\n"
    )
    assert main(["zoo", "train", "--algo", "dddqn", "--env", "CartPole-v1", "-conf", "mine.yml", *QUICK]) == 0
    model = DoubleDuelingDQN.load(next(tmp_path.glob("logs/dddqn/*/*.zip")))
    assert (model.lr_schedule(0), model.exploration_schedule.end) == (0.25, 0.5)
    assert model.policy.activation_fn.__name__ == "Tanh"


def test_a_preset_can_be_named_as_the_conf_file(tmp_path):
    main(["zoo", "train", "--algo", "ddqrdqn", "--env", "DrugDosing-v0", "--conf-file", "rainbow", *QUICK])
    model = DoubleDuelingQRDQN.load(next(tmp_path.glob("logs/ddqrdqn/*/*.zip")))
    assert (model.noisy, model.prioritized_replay, model.n_steps) == (True, True, 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --conf-file rainbow", "Add --algo ddqrdqn"),
        ("train --conf-file rainbw", "Did you mean 'rainbow'"),
        ("enjoy -f logs", "logs/dddqn folder was not found"),
    ],
)
def test_ordinary_mistakes_get_a_message(line, message, capsys):
    assert main(["zoo", *line.split(), "--env", "DrugDosing-v0"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("algo", ["dddqn", "ddqrdqn"])
def test_optimize_finishes_its_trials(algo):
    study = ["--storage", "sqlite:///study.db", "--study-name", "s", "--n-trials", "2", "--no-optim-plots"]
    options = ["--algo", algo, "--env", "MaxBiasMDP-v0", "--optimize", "--n-evaluations", "1"]
    main(["zoo", "train", *options, *study, *QUICK, "learning_starts:62"])
    trials = optuna.load_study(study_name="s", storage="sqlite:///study.db").trials
    assert [trial.state for trial in trials] == [optuna.trial.TrialState.COMPLETE] * 2
    assert ("n_quantiles" in trials[0].params) == (algo == "ddqrdqn")


@pytest.mark.parametrize("algo", ["dddqn", "dqn"])
def test_register_serves_a_users_launcher_and_leaves_stock_algorithms_alone(
    algo, tmp_path, monkeypatch, capsys
):
    zoo.register()
    monkeypatch.setattr(sys, "argv", ["train.py", "--algo", algo, "--env", "DrugDosing-v0", *QUICK])
    train()
    assert f"{algo}.yml" in capsys.readouterr().out
    assert callbacks.evaluate_policy is evaluation.evaluate_policy
    assert rl_zoo3.ALGOS[algo].load(next(tmp_path.glob(f"logs/{algo}/*/*.zip"))).num_timesteps == 64


def test_gap_finds_the_set_up_of_a_zoo_run(capsys):
    wrappers = ["normalize:True", "--env-kwargs", "n_actions:3"]
    main(["zoo", "train", "--algo", "dqn", "--env", "MaxBiasMDP-v0", *QUICK, *wrappers])
    assert main(["gap", "logs/dqn/MaxBiasMDP-v0_1/MaxBiasMDP-v0.zip"]) == 0
    assert "MaxBiasMDP-v0 (env_kwargs={'n_actions': 3}, normalize=True)" in capsys.readouterr().out

    best = shutil.copy(
        "logs/dqn/MaxBiasMDP-v0_1/MaxBiasMDP-v0.zip", "logs/dqn/MaxBiasMDP-v0_1/best_model.zip"
    )
    assert main(["gap", best]) == 2  # the folder has only the statistics of the run's end
    option = re.search(r"add (--vec-normalize \S+)\.$", capsys.readouterr().err)[1]
    assert main(["gap", best, *option.split()]) == 0


class Rotating(gym.Env):
    """One action is legal at a time, and any other raises. Each of the four steps pays ``pay * bonus``."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(3)

    def __init__(self, pay=1.0, bonus=1.0, method=False):
        self.reward, self.in_info = pay * bonus, not method
        if method:
            self.action_masks = lambda: np.arange(3) == self.legal

    def observe(self):
        self.legal = self.np_random.integers(3)
        return np.zeros(1, np.float32), {"action_mask": np.arange(3) == self.legal} if self.in_info else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def step(self, action):
        if action != self.legal:
            raise RuntimeError("an illegal action")
        self.time += 1
        observation, info = self.observe()
        return observation, self.reward, self.time == 4, False, info


@pytest.mark.parametrize("method", [True, False], ids=["action_masks()", "info"])
def test_evaluation_tuning_and_enjoy_have_the_masks_and_the_files_env(method, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(gym.registry, "Rotating-v0", gym.envs.registration.EnvSpec("Rotating-v0", Rotating))
    (tmp_path / "mine.yml").write_text(
        "Rotating-v0:\n  n_timesteps: 040\n  learning_starts: 38\n  buffer_size: 1e2\n  normalize: true\n"
        f"  action_masking: 'true'\n  env_kwargs: {{pay: 5, method: {method}}}\n"
    )
    train = [
        "zoo",
        "train",
        "--env",
        "Rotating-v0",
        "--conf-file",
        "mine.yml",
        "--env-kwargs",
        "bonus:2",
        "--eval-freq",
        "20",
    ]
    assert main(train) == 0
    evaluations = np.load("logs/dddqn/Rotating-v0_1/evaluations.npz")
    assert evaluations["timesteps"].tolist() == [20, 40] and (evaluations["results"] == 40).all()
    best = DoubleDuelingDQN.load("logs/dddqn/Rotating-v0_1/best_model")
    assert best.normalize_observations and best.normalize_rewards

    assert main(["zoo", "enjoy", "--env", "Rotating-v0", "-f", "logs", "--no-render", "-n", "20"]) == 0
    assert "Mean reward: 40.00" in capsys.readouterr().out
    assert main([*train, "--trained-agent", "logs/dddqn/Rotating-v0_1/Rotating-v0.zip"]) == 0
    assert main([*train, *["--optimize", "--n-trials", "1", "--n-evaluations", "1", "--no-optim-plots"]]) == 0
    assert "Value:  40.0" in capsys.readouterr().out


def test_a_missing_zoo_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "rl_zoo3.train", None)
    assert main(["zoo", "train"]) == 2
    assert "sb3-double-dueling[zoo]" in capsys.readouterr().err


@pytest.mark.parametrize("preset", ["dddqn", "ddqrdqn", "rainbow"])
def test_every_preset_entry_is_valid_and_has_numbers_that_rl_zoo3_reads_as_numbers(preset):
    entries = yaml.safe_load(PRESETS[preset].read_text())
    examples = {"default": "FrozenLake-v1", "atari": "ALE/Pong-v5", "minatar": "MinAtar/Asterix-v0"}
    for key in entries.keys() - {"algo"}:
        assert load_config(examples.get(key, key), preset).hyperparams == entries[key]
