"""The generality benchmark: its envs, its references and its results file."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.utils.env_checker import check_env

from benchmarks.generality import __main__ as command
from benchmarks.generality import arms, envs, references, scoring
from benchmarks.generality.tasks import GROUPS, TASKS
from sb3_double_dueling import DoubleDuelingDQN


@pytest.mark.parametrize("env_class", [envs.Inventory, envs.Battery, envs.Admission, envs.Maintenance])
def test_envs_follow_gymnasium_and_stay_in_their_spaces(env_class):
    env = env_class()
    check_env(env, skip_render_check=True)
    env.reset(seed=0)
    env.action_space.seed(0)
    assert all(env.step(env.action_space.sample())[0] in env.observation_space for _ in range(300))


def test_an_illegal_assignment_is_a_rejection():
    assert envs.Admission.legal([4, 0, 1], job=1) == [True, False, False, True]
    outcomes = [envs.Admission.assign([4, 0, 1], 1, action) for action in range(4)]
    assert outcomes == [([4, 0, 1], -2.5)] * 3 + [([4, 0, 2], 7.0)]


def test_the_held_out_tasks_stay_the_same():
    assert GROUPS["held-out"] == ["Acrobot", "Pendulum", "Blackjack", "Battery", "Maintenance"]
    assert len(GROUPS["development"]) == 10


@pytest.mark.parametrize("name", TASKS)
def test_each_reference_beats_random_play_and_agrees_with_the_stored_scale(name):
    if name == "LunarLander":
        pytest.importorskip("Box2D")
    fewest = 60 if name == "DoorKey" else 8  # random play seldom scores there
    episodes = max(TASKS[name].episodes // 30, fewest)
    random = scoring.random_returns(TASKS[name], episodes)
    reference = scoring.reference_returns(TASKS[name], episodes)
    assert reference.mean() > random.mean()
    for returns, end in ((random, 0), (reference, 1)):
        scores = scoring.score(name, returns)
        assert scores.mean() == pytest.approx(end, abs=0.01 + 4 * scores.std() / np.sqrt(episodes))


def test_the_solver_waits_for_the_larger_reward():
    model = {
        "start": [[(1, "start", 1, True)], [(0.5, "far", -1, False), (0.5, "start", -1, False)]],
        "far": [[(1, "far", 4, True)], [(1, "far", 0, True)]],
    }
    assert references.solve(model, (0, 1), lambda state, action: model[state][action]) == {
        "start": 1,
        "far": 0,
    }


def test_blackjack_has_sutton_and_bartos_policy():
    policy = references.blackjack(gym.make("Blackjack-v1"))

    def first_sticks(soft):
        return [
            min(total for total in range(12, 22) if not policy((total, card, soft))) for card in range(1, 11)
        ]

    assert first_sticks(soft=0) == [17, 13, 13, 12, 12, 12, 17, 17, 17, 17]
    assert first_sticks(soft=1) == [19, 18, 18, 18, 18, 18, 18, 18, 19, 19]


def test_batched_play_matches_one_episode_at_a_time(monkeypatch):
    monkeypatch.setattr(scoring, "BATCH", 3)
    make, expected = TASKS["CartPole"].make, []
    for episode in range(7):
        env = gym.wrappers.RecordEpisodeStatistics(make())
        observation, info = env.reset(seed=scoring.FIRST_SEED + episode)
        while "episode" not in info:
            observation, *_, info = env.step(int(observation[2] > 0))
        expected.append(info["episode"]["r"])
    returns = scoring.play(make, lambda observations, masks: [int(each[2] > 0) for each in observations], 7)
    assert returns.tolist() == expected


@pytest.mark.parametrize("name", ["Admission", "Taxi"])
def test_a_model_with_masks_is_given_them(name):
    model = DoubleDuelingDQN("MlpPolicy", TASKS[name].make(), action_masking=True, buffer_size=10, seed=0)
    player, legal = arms.greedy_player(model), []

    def watched(observations, masks):
        actions = player(observations, masks)
        legal.extend(mask[action] for mask, action in zip(masks, actions, strict=True))
        return actions

    scoring.play(TASKS[name].make, watched, 3)
    assert len(legal) >= 300 and all(legal)


@pytest.mark.parametrize(("name", "n_envs"), [("CliffWalking", 4), ("DoorKey", 4), ("Inventory", 1)])
def test_the_recipe_gets_an_id_and_its_arguments_where_there_is_one(name, n_envs):
    model = arms.recipe_model(TASKS[name].make, 0, {"n_timesteps": 8, "compile": False})
    assert model.n_envs == n_envs and model.cut_returns
    if name == "CliffWalking":
        assert model.env.envs[0].spec.max_episode_steps == 200
    assert len(scoring.play(TASKS[name].make, arms.greedy_player(model), 2)) == 2


def test_stock_arms_train_and_are_not_run_twice(tmp_path, capsys):
    out = tmp_path / "new" / "results.csv"
    argv = ["--arms", "DQN", "--steps", "120", "--seeds", "0", "--out", str(out), "--tasks", "Maintenance"]
    command.main(argv)
    first = out.read_text()
    command.main([*argv, "Battery"])
    assert out.read_text().startswith(first)
    results = pd.read_csv(out)
    assert results.task.tolist() == ["Maintenance", "Battery"]
    for run in results.itertuples():
        assert run.score == pytest.approx(scoring.score(run.task, run.mean_return), abs=1e-3)
    assert f"| **Minimum** |  |  | {results.score.min():.3f} |" in capsys.readouterr().out


def test_the_table_keeps_settings_lengths_and_seeds_apart(tmp_path, monkeypatch, capsys):
    calls = []

    def train_and_play(task, arm, seed, steps, overrides):
        calls.append((arm, overrides))
        return -200 + 50 * seed if overrides else -200, 1.0

    def printed(*argv):
        capsys.readouterr()
        command.main(["--tasks", "MountainCar", "--out", str(tmp_path / "results.csv"), *argv])
        return capsys.readouterr().out

    monkeypatch.setattr(command, "train_and_play", train_and_play)
    changed = ["--set", "gamma=0.9", "--set", "net_arch=[8,8]"]
    printed("--seeds", "1", "2")
    assert "| -100 | 0.75 | 0.00 | 0.00 | -125 | -150 |" in printed("--seeds", "1", "2", *changed)
    assert calls[6:] == [("recipe", {"gamma": 0.9, "net_arch": [8, 8]})] * 2
    assert "| -100 | 1.00 (1 of 2) | 0.00 (1 of 2) |" in printed("--table", "--seeds", "2", "3", *changed)
    assert "| -100 |  |  |  |  |  |" in printed("--table", "--seeds", "1", "--steps", "5")
    assert len(calls) == 8


def test_a_setting_needs_a_value(capsys):
    with pytest.raises(SystemExit):
        command.main(["--table", "--set", "gamma"])
    assert "KEY=VALUE, not 'gamma'" in capsys.readouterr().err
