"""The gap against known answers, in the cases where averaging played episodes goes wrong."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium.wrappers import TimeAwareObservation, TimeLimit
from sb3_contrib import QRDQN
from scipy import stats
from stable_baselines3 import DQN, PPO

from benchmarks.gap_processes import Leaky, constant, frozen_lake_q, known_model
from sb3_double_dueling import measure_prediction_gap
from sb3_double_dueling.gap.estimator import pooled_interval
from sb3_double_dueling.gap.plot import calibration_figure

FEW = {"n_streams": 2, "n_states": 20}


def covers(interval, truth):
    return interval[0] <= truth <= interval[1]


class SelfTruncating(gym.Wrapper):
    """A time limit that is not a TimeLimit."""

    def __init__(self, env, limit):
        super().__init__(env)
        self.limit = limit

    def reset(self, **kwargs):
        self.age = 0
        return super().reset(**kwargs)

    def step(self, action):
        observation, reward, terminated, _, info = super().step(action)
        self.age += 1
        return observation, reward, terminated, self.age >= self.limit, info


class Script(gym.Env):
    """Pays the given rewards in turn and then ends. It observes the step's number."""

    def __init__(self, rewards):
        self.rewards = rewards
        self.observation_space = gym.spaces.Discrete(len(rewards) + 1)
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return 0, {}

    def step(self, action):
        self.age += 1
        return self.age, self.rewards[self.age - 1], self.age == len(self.rewards), False, {}


def balancing(value):
    """Q-values of a controller that keeps CartPole up for ever."""

    def q_values(observations):
        right = observations @ np.array([0.1, 0.5, 10, 2]) > 0
        return np.column_stack([value - right, value - ~right])

    return q_values


def test_every_field_on_a_case_worked_out_on_paper():
    table = np.array([[5.0, 1.0], [2.0, 4.0], [3.0, 3.0]])
    model = known_model(Script([1, 2, 4]), table.__getitem__, gamma=0.5)
    result = measure_prediction_gap(model, n_streams=2, n_states=3)
    assert result.predictions.tolist() == [5, 4, 3] * 2
    assert result.returns.tolist() == [3, 4, 4] * 2
    assert (result.predicted, result.realized, result.gap) == pytest.approx((4, 11 / 3, 1 / 3))
    assert result.relative_gap == pytest.approx(1 / 11)
    assert result.interval == pytest.approx((1 / 3, 1 / 3), abs=1e-4)
    assert (result.start_gap, *result.start_interval) == pytest.approx((2, 2, 2), abs=1e-4)
    assert (result.score, result.value, result.advantage_spread) == (7, 3, 2)
    assert (result.tail_bound, result.reward_scale, result.distinct_streams) == (0, 1, 1)
    assert result.steps == 2 * 4  # one more step shows that the game is over
    assert "overestimates" in result.summary().splitlines()[0]
    assert "identical" in result.summary()


@pytest.mark.parametrize(
    ("value", "verdict"), [(100.0, "can't tell"), (80.0, "underestimates"), (120.0, "overestimates")]
)
def test_cartpole_balanced_past_its_limit(value, verdict):
    result = measure_prediction_gap(known_model("CartPole-v1", balancing(value)), n_streams=3)
    assert result.gap == pytest.approx(value - 100, abs=0.02)
    assert covers(result.interval, value - 100)
    assert (result.verdict, result.score, result.distinct_streams) == (verdict, 500, 3)
    assert result.steps == 3 * (200 + 688)  # 0.99 ** 688 is the first power under the tolerance


def test_a_solved_cartpole_agent_that_underestimates_is_not_called_an_overestimator():
    model = known_model("CartPole-v1", balancing(98.5))
    cut_at_the_limit = 98.5 - np.mean([(1 - 0.99**left) / 0.01 for left in range(1, 501)])
    assert cut_at_the_limit == pytest.approx(18.2, abs=0.1)
    assert measure_prediction_gap(model, n_streams=2, n_states=500).gap == pytest.approx(-1.5, abs=0.01)


def test_frozen_lake_with_its_exact_q():
    table = frozen_lake_q()
    assert table[0].max() == pytest.approx(0.542, abs=1e-3)
    result = measure_prediction_gap(known_model("FrozenLake-v1", table.__getitem__), n_streams=100)
    assert covers(result.interval, 0) and covers(result.start_interval, 0)
    assert result.interval[1] < 0.06  # returns cut at the limit give +0.084
    assert result.score == pytest.approx(0.74, abs=0.06)  # 0.82 without the limit


@pytest.mark.parametrize(
    ("end_chance", "wrapper", "naive_gap"),
    [(0.002, TimeLimit, 9.6), (0.002, SelfTruncating, 9.6), (0.02, None, 14.1)],
)
def test_random_episode_lengths_do_not_bias_the_gap(end_chance, wrapper, naive_gap):
    env = Leaky(end_chance)
    model = known_model(wrapper(env, 500) if wrapper else env, constant(env.value(), 0))
    result = measure_prediction_gap(model, n_streams=100)
    assert covers(result.interval, 0)
    assert result.interval[1] < naive_gap


def test_a_limit_that_cannot_be_lifted_gives_one_early_window_and_a_bound():
    result = measure_prediction_gap(known_model(SelfTruncating(Leaky(), 100), constant(80, 0)), n_streams=2)
    unplayed = np.mean([0.99 ** (99 - age) for age in range(10)])
    assert len(result.returns) == 2 * 2 * 10
    assert result.gap == pytest.approx(-20 * (1 - unplayed))
    assert result.tail_bound == pytest.approx(80 * unplayed)
    assert covers(result.interval, -20)
    assert "first 10 states" in result.summary()


def test_an_env_that_fails_past_its_limit_keeps_the_limit():
    class Endless(Script):
        def step(self, action):
            return *super().step(action)[:2], False, False, {}

    model = known_model(TimeLimit(Endless([1] * 50), 50), constant(2, 0), gamma=0.5)
    result = measure_prediction_gap(model, n_streams=2, n_states=50)
    assert (result.gap, result.score) == pytest.approx((0, 50))
    assert "was not lifted" in result.summary()
    with pytest.raises(IndexError):
        measure_prediction_gap(known_model(TimeLimit(Endless([1] * 5), 50), constant(2, 0)))


def test_states_past_nested_limits_are_played_but_not_scored():
    model = known_model(TimeLimit(TimeLimit(Leaky(), 5), 30), constant(10, 0), gamma=0.9)
    result = measure_prediction_gap(model, n_streams=2)
    assert (len(result.returns), result.score) == (10, 5)
    assert result.gap == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("clock", [True, False])
def test_the_limit_ends_the_return_where_the_task_or_the_buffer_says_so(clock):
    env = TimeAwareObservation(gym.wrappers.TimeLimit(Leaky(), 3)) if clock else TimeLimit(Leaky(), 3)
    buffer = {"handle_timeout_termination": clock}
    model = known_model(env, constant(1, 0), gamma=0.5, replay_buffer_kwargs=buffer)
    assert measure_prediction_gap(model, n_streams=2, n_states=3).returns.tolist() == [1.75, 1.5, 1] * 2


def test_a_limit_is_lifted_after_its_class_was_replaced(monkeypatch):
    model = known_model(TimeLimit(Leaky(), 5), constant(10, 0), gamma=0.9)
    monkeypatch.setattr(gym.wrappers, "TimeLimit", type("Patched", (TimeLimit,), {}))  # as rl_zoo3 does
    assert measure_prediction_gap(model, n_streams=2).tail_bound < 0.02


def test_cliff_walking_policy_that_never_ends():
    env_id = max(name for name in gym.registry if name.startswith("CliffWalking-"))
    model = known_model(env_id, constant(-100, -101, -101, -101))
    result = measure_prediction_gap(model, n_streams=2, max_steps=3_000)
    assert result.gap == pytest.approx(0, abs=1e-3)
    assert (result.steps, result.score, result.verdict) == (3_000, -1_500, "can't tell")
    assert "before every game ended" in result.summary()


def test_a_tight_budget_is_kept_and_the_interval_still_covers():
    result = measure_prediction_gap(known_model(Leaky(), constant(80, 0)), max_steps=1_005)
    assert result.steps == 1_000
    assert covers(result.interval, -20)
    assert "before every return was known" in result.summary()


def test_gamma_one():
    ending = measure_prediction_gap(known_model(Script([1, 2, 4]), constant(7, 0), gamma=1), **FEW)
    assert (ending.start_gap, ending.tail_bound) == (0, 0)
    assert ending.returns[:3].tolist() == [7, 6, 4]
    endless = measure_prediction_gap(known_model(Leaky(), constant(7, 0), gamma=1), max_steps=100, **FEW)
    assert (endless.interval, endless.verdict) == ((-math.inf, math.inf), "can't tell")


def test_gamma_zero():
    model = known_model(TimeLimit(Leaky(), 20), constant(3, 0), gamma=0)
    assert measure_prediction_gap(model, **FEW).gap == 2


def test_a_diverged_net_neither_leaks_into_the_returns_nor_crashes():
    env = TimeLimit(Leaky(), 50)
    huge = measure_prediction_gap(known_model(env, constant(1e9, 0)), **FEW)
    assert (huge.realized, huge.verdict) == (pytest.approx(100), "overestimates")
    broken = measure_prediction_gap(known_model(env, constant(math.nan, 0)), **FEW)
    assert broken.verdict == "can't tell" and "not finite" in broken.summary()
    assert "can't tell" in calibration_figure(broken).axes[0].get_title()


@pytest.mark.parametrize("env_id", ["MaxBiasMDP-v0", "MiniPong-v0", "Corridor-v0", "DrugDosing-v0"])
def test_exact_q_values_have_no_gap(env_id):
    q_values = gym.make(env_id).unwrapped.optimal_q_values(0.99)
    result = measure_prediction_gap(known_model(env_id, q_values, policy_kwargs={"net_arch": []}))
    assert covers(result.interval, 0) and covers(result.start_interval, 0)
    assert abs(result.gap) <= 0.05 * abs(result.realized)


def test_epsilon_gives_the_returns_of_that_policy():
    class PaysActionOne(Leaky):
        def step(self, action):
            return np.ones(1, np.float32), float(action), True, False, {}

    model = known_model(PaysActionOne(), constant(0, 1))
    assert measure_prediction_gap(model, **FEW).gap == 0
    assert measure_prediction_gap(model, epsilon=0.5).gap == pytest.approx(0.25, abs=0.04)


def test_dict_observations():
    def env():
        space = gym.spaces.Dict(age=gym.spaces.Discrete(4))
        return gym.wrappers.TransformObservation(Script([1, 2, 4]), lambda age: {"age": age}, space)

    table = np.array([[8.0, 0], [7, 0], [5, 0]])
    model = known_model(env(), lambda obs: table[obs["age"]], "MultiInputPolicy", gamma=1)
    assert measure_prediction_gap(model, env, **FEW).gap == pytest.approx(1)


@pytest.mark.parametrize("algorithm", [DQN, QRDQN])
def test_stock_models_match_a_naive_loop(algorithm):
    model = algorithm("MlpPolicy", "CartPole-v1", buffer_size=1, seed=0, device="cpu")

    class FixedStart(gym.Wrapper):
        def reset(self, **kwargs):
            return self.env.reset(seed=3)

    env = FixedStart(gym.make("CartPole-v1"))
    observation, done, predictions = env.reset()[0], False, []
    while not done:
        tensor = th.as_tensor(observation)[None]
        q_values = model.q_net(tensor) if algorithm is DQN else model.quantile_net(tensor).mean(dim=1)
        predictions.append(q_values.max().item())
        observation, _, done, _, _ = env.step(model.predict(observation, deterministic=True)[0])
    length = len(predictions)
    result = measure_prediction_gap(model, env, n_streams=2, n_states=length)
    assert result.predictions == pytest.approx(predictions * 2, abs=1e-6)
    assert result.returns == pytest.approx([(1 - 0.99**left) / 0.01 for left in range(length, 0, -1)] * 2)


def test_the_interval_is_students_over_stream_means_and_wider_towards_a_long_tail():
    def both(means):
        values = np.add.outer(means, [-10.0, 0, 10]).ravel()
        student = stats.t.interval(0.95, 4, np.mean(means), stats.sem(means))
        return *pooled_interval(values, np.arange(5).repeat(3)), *student

    low, high, student_low, student_high = both([1, 2, 3, 4, 5])
    assert (low, high) == pytest.approx((student_low, student_high))
    low, high, student_low, student_high = both([0, 0, 0, 0, 5])
    # Standard error 1, skew 12 / 5 ** 1.5, t = 2.776.
    assert (low, high) == pytest.approx((student_low, student_high + 1.313), abs=1e-3)


def test_the_calibration_plot_holds_the_pairs_and_their_means():
    table = np.array([[5.0, 1.0], [2.0, 4.0], [3.0, 3.0]])
    result = measure_prediction_gap(known_model(Script([1, 2, 4]), table.__getitem__, gamma=0.5), **FEW)
    states, means, _ = calibration_figure(result).axes[0].lines
    assert states.get_xydata().tolist() == np.column_stack([result.returns, result.predictions]).tolist()
    assert means.get_xydata().tolist() == [[4, 3], [4, 4], [3, 5]]


@pytest.mark.parametrize(
    "setting",
    [
        {"seed": -1},
        {"n_streams": 1},
        {"n_streams": 10**9},
        {"n_states": 0.5},
        {"max_steps": 5},
        {"tolerance": 0},
        {"epsilon": 2},
    ],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        measure_prediction_gap(known_model(Leaky(), constant(0, 0)), **setting)


def test_a_model_without_q_values_is_refused():
    with pytest.raises(ValueError, match="not a PPO"):
        measure_prediction_gap(PPO("MlpPolicy", Leaky(), device="cpu"))


@pytest.mark.parametrize("seed", range(20))
def test_equal_streams_give_an_interval_of_no_width(seed):
    values = np.random.default_rng(seed).normal(3, 100, 37)
    interval = pooled_interval(np.tile(values, 7), np.repeat(range(7), 37))
    assert interval == pytest.approx([values.mean()] * 2, abs=1e-9)
