"""A study's folder holds only runs of the experiment that it names."""

import importlib
import itertools
import shutil
import sqlite3
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch

from sb3_double_dueling import ablate
from sb3_double_dueling.experiments import comparison
from sb3_double_dueling.experiments.metrics import Metrics
from tests.gap.test_training_env import Lift, Wage

SETTINGS = {"steps": 6, "seeds": 1, "variants": ["dqn"], "evaluations": 1, "jobs": 1, "progress_bar": False}
SETTINGS |= {
    "hyperparams": {"buffer_size": 10},
    "gap_kwargs": {"n_streams": 2, "n_states": 2, "max_steps": 20},
}
RARE_BONUS = 0.0
STEPS_TAKEN = {"count": 0}


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setattr(comparison, "write_report", lambda results: None)
    return lambda env, **changes: ablate(env, tmp_path / "study", **SETTINGS | changes)


class Shop(gym.Env):
    """Episodes of one step, which pay the table's next row."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, table=(1.0,), extra=None):
        self.table, self.extra, self.day = table, extra, 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        STEPS_TAKEN["count"] += 1
        rows, self.day = np.ravel(self.table), self.day + 1
        return 0, float(rows[self.day % len(rows)]) + RARE_BONUS * (self.day == 10**6), True, False, {}


def table(last):
    return np.append(np.ones(5000), last)


class Holder:
    count = itertools.count()

    def __init__(self, data):
        self.data, self.serial = data, next(self.count)


def test_the_same_env_is_recognised_however_it_is_made(study, capsys):
    def make():
        return Shop(pd.DataFrame({"pay": table(2)}), Holder({"a", "b"}))

    study(lambda: make())
    assert len(study(make, seeds=2).runs) == 2
    assert "Reused 1 finished runs" in capsys.readouterr().err


def test_an_env_that_plays_differently_is_refused_even_when_asked(study):
    study(lambda: Shop([1.0]))
    with pytest.raises(ValueError, match=r"another env \(Shop.table changed"):
        study(lambda: Shop([2.0]), resume=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: Shop(table(x)),
        lambda x: Shop(pd.DataFrame({"pay": table(x)})),
        lambda x: Shop(extra=torch.tensor(table(x))),
        lambda x: Shop(extra=Holder(table(x))),
        lambda x: gym.make("CartPole-v1", max_episode_steps=x * 5000),
        lambda x: gym.wrappers.TransformReward(Shop(), lambda reward: min(reward, x * 100)),
    ],
    ids=["array", "table", "tensor", "object", "time limit", "wrapper"],
)
def test_a_change_that_no_trial_would_meet_stops_reuse_unless_asked(study, make):
    for _ in range(2):
        study(lambda: make(1))
    with pytest.raises(ValueError, match=r"changed.*--resume"):
        study(lambda: make(2), seeds=2)
    assert len(study(lambda: make(2), seeds=2, resume=True).runs) == 2


def test_a_changed_constant_is_named(study, monkeypatch):
    study(Shop)
    monkeypatch.setitem(globals(), "RARE_BONUS", 5.0)
    with pytest.raises(ValueError, match="RARE_BONUS changed"):
        study(Shop)


def test_a_changed_file_is_named(study, tmp_path):
    (path := tmp_path / "prices.csv").write_text("1")
    study(Shop, env_kwargs={"extra": str(path)})
    path.write_text("2")
    with pytest.raises(ValueError, match=r"prices\.csv changed"):
        study(Shop, env_kwargs={"extra": str(path)})


def test_an_edited_class_behind_an_id_counts_but_a_comment_does_not(study, tmp_path, monkeypatch):
    def load(line):
        source = f"import gymnasium as gym\nclass Mine(gym.Wrapper):\n  def rare(self, x):\n    {line}\n"
        (tmp_path / "edited.py").write_text(source + "def make():\n  return Mine(gym.make('CartPole-v1'))")
        monkeypatch.delitem(sys.modules, "edited", raising=False)
        importlib.invalidate_caches()
        return "Mine-v0"

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", "edited:make"))
    study(load("return x + 1"))
    study(load("return x + 1  # one more"))
    with pytest.raises(ValueError, match=r"rare\(\) changed"):
        study(load("return x - 1 "))


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Shop(np.random.default_rng().random(3)), "does not repeat itself"),
        (lambda: Shop(extra=sqlite3.connect(":memory:")), "Shop.extra is opaque"),
    ],
)
def test_where_it_cannot_be_told_runs_are_reused_only_when_asked(study, make, message):
    assert not study(make).failures
    with pytest.raises(ValueError, match=message):
        study(make)
    assert len(study(make, seeds=2, resume=True).runs) == 2


def test_a_function_among_the_settings_counts(study):
    def schedule(rate):
        return {"learning_rate": lambda left: rate * left}

    for _ in range(2):
        study(Shop, overrides=schedule(0.1))
    with pytest.raises(ValueError, match="rate changed"):
        study(Shop, overrides=schedule(0.2))


def test_data_that_changes_during_a_study_fails_the_later_runs(study):
    prices = [1.0]

    class Meddle(Metrics):
        def _on_training_end(self):
            prices[0] = 2.0

    results = study(lambda: Shop(list(prices)), seeds=2, metrics=Meddle)
    assert results.runs["score"].tolist() == [1]
    assert "not the one that the study began with" in results.failures["dqn_seed1"]


@pytest.mark.parametrize("kind", [pd.Series, torch.tensor, partial(np.tile, reps=200)])
def test_swept_values_that_print_alike_stay_apart_and_are_found_again(study, kind):
    study(Shop, sweep={"env_kwargs.table": [kind([1.0])]})
    results = study(Shop, sweep={"env_kwargs.table": [kind([pay]) for pay in (3.0, 2.0, 1.0)]})
    assert results.runs["score"].tolist() == [1, 3, 2]


@pytest.mark.parametrize("values", [[1, "1"], [(1, 2), [1, 2]]])
def test_swept_values_that_would_share_a_label_are_refused(study, values):
    with pytest.raises(ValueError, match="cannot be told apart"):
        study(Shop, sweep={"env_kwargs.extra": values})


def test_a_new_swept_value_is_checked_against_the_old_ones(study):
    study(lambda: Shop([1.0]), sweep={"gamma": [0.5]})
    assert study(lambda: Shop([1.0]), sweep={"gamma": [0.6]}).settings == ["0.5", "0.6"]
    with pytest.raises(ValueError, match="another env"):
        study(lambda: Shop([2.0]), sweep={"gamma": [0.7]})


def test_no_runs_are_added_to_those_of_the_first_format(study, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "study_1", tmp_path / "study")
    with pytest.raises(ValueError, match="earlier release"):
        study("MaxBiasMDP-v0", resume=True)


class Hashed(Wage):
    """Plays in another way in each process."""

    def __init__(self):
        super().__init__()
        self.names = list(set("abcdefghij"))

    def step(self, action):
        return np.ones(1, np.float32), float(hash(self.names[0]) % 10**6), True, False, {}


def test_an_env_that_depends_on_string_hashes_can_be_studied_in_workers(study):
    results = study(Hashed, seeds=2, jobs=2)
    assert len(results.runs) == 2 and not results.failures


def test_a_study_follows_a_curriculum(study):
    class Promote(Metrics):
        def _on_step(self):
            if self.num_timesteps == 4:
                self.model.env.env_method("promote")
            return True

    assert study(Wage, evaluations=2, metrics=Promote).evaluations["score"].tolist() == [1, 3]


def test_a_study_measures_a_shared_simulator_in_other_processes(study):
    class Floors(Metrics):
        def _on_step(self):
            self.record("floor", self.num_timesteps, self.locals["new_obs"].item())
            return True

    results = study(Lift, evaluations=3, metrics=Floors)
    assert results.metrics["value"].tolist() == [1, 2, 3, 4, 0, 1, 2, 3]
    assert results.evaluations["score"].tolist() == [5] * 3


def test_a_bug_in_the_env_is_reported_with_its_own_line(study):
    class Buggy(Shop):
        def step(self, action):
            return {}["price"]

    assert 'return {}["price"]' in study(Buggy).failures["dqn_seed0"]
