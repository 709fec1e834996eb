"""Scores against known answers, and against plain loops."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from sb3_contrib import QRDQN
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_double_dueling import Agent, DoubleDuelingDQN, evaluate
from sb3_double_dueling.evaluation.episodes import Episode, gap_of, play_episodes, steps_of
from sb3_double_dueling.evaluation.score import Score
from sb3_double_dueling.gap.measure import hashed_seed
from sb3_double_dueling.gap.stage import Stage
from tests.cli.test_commands import fix_q_values
from tests.helpers import Counter, Masked, assert_same_weights, make, masked_env


class ShortOrLong(Counter):
    """A coin decides whether an episode has 1 step or 41."""

    def reset(self, *, seed=None, options=None):
        first = super().reset(seed=seed)
        self.length = 41 if self.np_random.random() < 0.5 else 1
        return first


class Lives(Counter):
    """Three lives of four steps, at 5 points a step."""

    def __init__(self):
        super().__init__(length=12)
        self.ale = self

    def lives(self):
        return 3 - self.time // 4

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, 5.0, *rest


class MaskInInfo(gym.Env):
    def __init__(self):
        self.inner = Masked()
        self.observation_space, self.action_space = self.inner.observation_space, self.inner.action_space

    def reset(self, *, seed=None, options=None):
        return self.inner.reset(seed=seed)[0], {"action_mask": self.inner.mask}

    def step(self, action):
        return *self.inner.step(action)[:4], {"action_mask": self.inner.mask}


class Switches(gym.Env):
    """Shows a Tuple, and pays the sum of two actions, once."""

    observation_space = gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Discrete(2)])
    action_space = gym.spaces.MultiDiscrete([2, 5])

    def reset(self, *, seed=None, options=None):
        return (2, 1), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return (0, 0), float(sum(action)), True, False, {}


class Geometric(Counter):
    """Ends with a chance of 0.05 at each step, so every state is worth the same."""

    def step(self, action):
        return self.observe(), 1.0, bool(self.np_random.random() < 0.05), False, {}


@pytest.mark.parametrize("env", [Switches, Switches(), make_vec_env(Switches, 3), None])
def test_a_model_with_adapted_spaces_is_scored_on_the_raw_env(env):
    model = DoubleDuelingDQN.from_preset(Switches, verbose=0)
    score = evaluate(model if env is None else model.agent(), env, episodes=200)
    assert set(score.returns) == {sum(model.agent().act((2, 1)))}
    assert score.random_mean == pytest.approx(2.5, abs=0.35)  # three standard errors


@pytest.mark.parametrize("limit", [1000, 40])
def test_the_gap_of_a_scores_episodes_covers_the_true_one(limit):
    model = make(gym.wrappers.TimeLimit(Geometric(), limit), gamma=0.9, dueling=False)
    fix_q_values(model, [10.0] * 3)
    with Stage(model, None, 10, True) as stage:
        episodes = play_episodes(stage, 1000, seed=0, keep=1000)
        gaps = [gap_of(stage, episodes[first : first + 10]) for first in range(0, 1000, 10)]
    truth = 10 - 1 / (1 - 0.9 * 0.95)
    assert np.mean([low <= truth <= high for low, high in (gap.interval for gap in gaps)]) >= 0.88
    assert gap_of(stage, episodes).gap == pytest.approx(truth, abs=0.25)


@pytest.mark.parametrize(("gamma", "is_given"), [(0.5, True), (0.99, False)])
def test_episodes_that_a_time_limit_cuts_well_within_the_horizon_give_no_gap(gamma, is_given):
    model = make(gym.make("CartPole-v1", max_episode_steps=7), gamma=gamma, dueling=False)
    fix_q_values(model, [1 / (1 - gamma)] * 2)
    with Stage(model, None, 4, True) as stage:
        assert (gap_of(stage, play_episodes(stage, 4, seed=0, keep=7)) is not None) == is_given


@pytest.mark.parametrize("cls", [DQN, QRDQN])
def test_every_kind_of_env_gives_the_same_episodes(cls):
    model = make(cls=cls)
    envs = ["CartPole-v1", lambda: gym.make("CartPole-v1"), gym.make("CartPole-v1"), None]
    scores = [evaluate(model, env, episodes=13) for env in [*envs, make_vec_env("CartPole-v1", 2)]]
    assert len(scores[0].returns) == len(scores[0].random.returns) == 13
    assert all(score.returns.tolist() == scores[0].returns.tolist() for score in scores)
    assert evaluate(model, episodes=13, seed=1).random.returns.tolist() != scores[0].random.returns.tolist()


def test_a_saved_agent_scores_as_the_model_does_under_its_wrappers(tmp_path):
    env = VecNormalize(VecFrameStack(make_vec_env("CartPole-v1"), 3))
    model = make(env).learn(200)
    model.save(tmp_path / "model.zip")
    env.training, expected = False, []
    for index in range(6):
        env.seed(hashed_seed(4) + index)
        obs, infos = env.reset(), [{}]
        while "episode" not in infos[0]:
            obs, _, _, infos = env.step(model.predict(obs, deterministic=True)[0])
        expected.append(infos[0]["episode"]["r"])
    for player in (model, Agent.load(tmp_path / "model.zip")):
        assert evaluate(player, "CartPole-v1", 6, seed=4).returns.tolist() == expected


def test_long_episodes_count_as_often_as_short_ones():
    model = make(ShortOrLong())
    means = [evaluate(model, episodes=10, seed=seed).mean for seed in range(30)]
    assert np.mean(means) == pytest.approx(21, abs=3.5)  # three standard errors


def test_a_game_is_scored_whole_and_unclipped():
    score = evaluate(make(ClipRewardEnv(EpisodicLifeEnv(Lives()))), episodes=25)
    assert score.returns.tolist() == [60] * 25
    assert "60 (the same in all 25 episodes)" in str(score)


@pytest.mark.parametrize("env", [masked_env, lambda: gym.wrappers.TimeLimit(MaskInInfo(), 5)])
def test_the_agent_and_random_play_obey_masks(env):
    score = evaluate(make(env(), action_masking=True), env, episodes=300)
    low, high = score.random.interval
    assert low < 1.5 * sum(0.9**step for step in range(5)) < high


def test_an_env_that_never_ends_is_cut_and_the_result_says_so(monkeypatch):
    model = make(Counter(length=np.inf))
    score = evaluate(model, episodes=15, max_episode_steps=20)
    assert (score.returns.tolist(), score.cut) == ([20] * 15, 15)
    assert "cut at 20 steps" in str(score)
    monkeypatch.setattr("sb3_double_dueling.evaluation.episodes._MAX_CUT_STEPS", 200)
    assert len(evaluate(model, episodes=1000, max_episode_steps=20).returns) == 10


def test_a_time_limit_ends_an_episode_and_is_no_cut():
    score = evaluate(make(gym.wrappers.TimeLimit(Counter(length=50), 9)), episodes=12)
    assert (score.returns.tolist(), score.cut) == ([9] * 12, 0)


def test_training_goes_on_as_if_nothing_had_happened():
    results = []
    for disturb in (False, True):
        model = make().learn(60)
        if disturb:
            evaluate(model, model.env, episodes=3)
        results.append((model.learn(60, reset_num_timesteps=False), random.random(), th.rand(1).item()))
    assert_same_weights(results[0][0], results[1][0])
    assert results[0][1:] == results[1][1:]


@pytest.mark.parametrize("draw", ["normal", "exponential"])
def test_the_interval_covers_the_mean(draw):
    samples = getattr(np.random.default_rng(0), draw)(1.0, size=(600, 20))
    intervals = np.array([Score([Episode(value) for value in sample]).interval for sample in samples])
    assert 0.93 < np.mean((intervals[:, 0] < 1) & (intervals[:, 1] > 1)) < 0.98
    assert "no interval" in str(Score([Episode(3.0)]))


def test_kept_steps_show_what_the_agent_saw_and_did():
    model = make(masked_env(), action_masking=True)
    with Stage(model, None, 3, True) as stage:
        episodes = play_episodes(stage, 7, seed=0, keep=100)
    for episode in episodes:
        assert sum(step.reward for step in episode.steps) == episode.score
        for step in episode.steps:
            assert step.mask.tolist() == step.observation.tolist() and step.reward == step.action
            assert step.q_values == pytest.approx(model.q_values(step.observation), abs=1e-6)


@pytest.mark.parametrize("env", [ShortOrLong(), Counter(np.inf), Counter(30, truncate=True)])
def test_a_budget_is_never_exceeded(env):
    with Stage(make(env), None, 4, True) as stage:
        for budget in (0, 1, 29, 100, 700):
            episodes = play_episodes(stage, 100, seed=budget, budget=budget)
            assert steps_of(episodes) <= budget and bool(episodes) == bool(budget)
    assert steps_of(episodes) > 600


@pytest.mark.parametrize("argument", ["episodes", "max_episode_steps", "seed"])
def test_bad_arguments_are_named(argument):
    with pytest.raises(ValueError, match=argument):
        evaluate(make(), **{argument: -1})


def test_other_algorithms_are_refused():
    with pytest.raises(ValueError, match="not a PPO"):
        evaluate(PPO("MlpPolicy", "CartPole-v1"))
