"""Statistics inside the model: it takes and gives the env's own units, wherever it is used."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_double_dueling import DoubleDuelingDQN, DoubleDuelingQRDQN, load_model, measure_prediction_gap
from sb3_double_dueling.normalization import RunningScale
from tests.helpers import Counter, Sampled, image, make

BOTH = {"normalize_observations": True, "normalize_rewards": True}


class Threshold(gym.Env):
    """One step, in awkward units: it pays `prize` for telling whether a reading is above 5,000.5."""

    observation_space, action_space = spaces.Box(5000, 5001, (1,)), spaces.Discrete(2)

    def __init__(self, prize=1e4):
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.reading = np.float32([5000.1 + 0.8 * (self.np_random.random() < 0.5)])
        return self.reading, {}

    def step(self, action):
        return self.reading, self.prize * (action == (self.reading[0] > 5000.5)), True, False, {}


@pytest.mark.parametrize("prize", [1e4, 1e-4])
@pytest.mark.parametrize("options", [{}, {"cls": DoubleDuelingQRDQN, "policy_kwargs": {"n_quantiles": 3}}])
def test_it_learns_in_any_units_and_answers_in_the_envs(prize, options, tmp_path):
    settings = {"train_freq": 1, "exploration_final_eps": 1.0, "learning_rate": lambda left: 3e-3 * left}
    model = make(Threshold(prize), **BOTH, **settings, **options).learn(500)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    readings, loaded = np.float32([[5000.1], [5000.9]]), load_model(tmp_path / "model")
    assert loaded.q_values(readings) == pytest.approx(prize * np.eye(2), abs=0.05 * prize)
    for player in (loaded, type(model.policy).load(tmp_path / "policy")):
        assert player.predict(readings, deterministic=True)[0].tolist() == [0, 1]
    assert [loaded.agent().act(reading) for reading in readings] == [0, 1]
    result = measure_prediction_gap(loaded, Threshold(prize), n_streams=2, n_states=5)
    assert (result.realized, result.predicted) == pytest.approx((prize, prize), rel=0.05)


def test_running_statistics_equal_those_of_all_the_data():
    rng, running = np.random.default_rng(0), RunningScale((2,), floor=0)
    batches = [rng.normal([100 + shift, 0], [1, 1e-6], (rng.integers(1, 99), 2)) for shift in range(20)]
    for batch in batches:
        running.update(batch)
    assert running.mean.numpy() == pytest.approx(np.concatenate(batches).mean(0), rel=1e-4)
    assert running.scale.numpy() == pytest.approx(np.concatenate(batches).std(0), rel=1e-4)


def test_only_boxes_of_numbers_are_scaled():
    parts = {"pixels": image(1, 8, 8), "flags": spaces.Box(0, 1, (2,), bool), "n": spaces.Discrete(3)}
    env = Sampled(spaces.Dict(parts | {"x": spaces.Box(5, 6, ())}))
    model = make(env, policy="MultiInputPolicy", **BOTH, gradient_steps=0).learn(64)
    scaler = model.q_net.scaler
    assert scaler.keys == ["x"] and scaler is model.q_net_target.scaler
    assert scaler.parts[0].mean.item() == pytest.approx(model.replay_buffer.observations["x"][:64].mean())


def test_rewards_are_scaled_by_the_spread_of_discounted_sums_and_never_clipped():
    model = make(Counter(4), gamma=0.5, normalize_rewards=True, gradient_steps=0).learn(64)
    sums = np.array([1, 1.5, 1.75, 1.875])
    scale = np.hypot(sums.std(), 0.1 * sums.mean())
    assert model.q_net.scaler.returns.scale.item() == pytest.approx(scale)
    model.replay_buffer.rewards[:] = 1e6
    model.train(1, 8)
    assert model.logger.name_to_value["train/td_error"] == pytest.approx(1e6 / scale, rel=1e-4)


@pytest.mark.parametrize("prize", [0.0, 3.0])
def test_a_constant_is_not_blown_up(prize):
    env = gym.wrappers.TransformReward(Counter(1), lambda _: prize)
    env = gym.wrappers.TransformObservation(env, lambda _: np.float32([0, 0.1]), None)
    model = make(env, train_freq=1, learning_rate=lambda left: 1e-2 * left, **BOTH).learn(400)
    assert model.q_values([0, 0.1]).max() == pytest.approx(prize, abs=0.1)


def test_statistics_move_with_the_weights_and_evaluation_leaves_them_alone():
    source, other = make(**BOTH).learn(128), make(seed=1, **BOTH)
    other.set_parameters(source.get_parameters())
    obs = np.random.default_rng(0).normal(size=(9, 4))
    for _ in range(2):
        assert np.array_equal(other.q_values(obs), source.q_values(obs))
        other.policy.set_training_mode(True)
        other.q_net(th.ones(99, 4))
    source.save(file := io.BytesIO())
    with pytest.raises(ValueError, match="trained with normalize_rewards=True"):
        DoubleDuelingDQN.load(file, normalize_rewards=False)
    source.normalize_observations = False
    with pytest.raises(ValueError, match="normalize_observations=False, but"):
        source.learn(4)
