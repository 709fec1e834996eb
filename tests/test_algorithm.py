"""The models against the stock classes and a naive reference."""

import inspect
import math

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.logger import configure

from sb3_double_dueling import DoubleDuelingDQN, DoubleDuelingQRDQN, ExponentialSchedule, policies
from tests.helpers import Counter, Sampled, assert_same_weights, make, weights

PAIRS = [(DoubleDuelingDQN, DQN), (DoubleDuelingQRDQN, QRDQN)]


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize(("ours", "stock"), PAIRS)
def test_switches_off_is_the_stock_class(ours, stock, n_steps):
    settings = dict(
        n_steps=n_steps, train_freq=2, gradient_steps=3, buffer_size=150, exploration_fraction=0.5
    )
    if stock is QRDQN:
        settings["policy_kwargs"] = {"n_quantiles": 5}
    model = make(gym.make("CartPole-v1", max_episode_steps=15), ours, double=False, dueling=False, **settings)
    initial = weights(model)
    model.learn(220)
    reference = make(gym.make("CartPole-v1", max_episode_steps=15), stock, **settings).learn(220)
    assert model._n_updates == reference._n_updates == 300
    assert_same_weights(model, reference, atol=2e-5)
    assert max((weights(model)[name] - value).abs().max() for name, value in initial.items()) > 0.05


class NaiveDouble(DQN):
    def train(self, gradient_steps, batch_size):
        for _ in range(gradient_steps):
            data = self.replay_buffer.sample(batch_size)
            loss = 0
            for i in range(batch_size):
                with th.no_grad():
                    best = self.q_net(data.next_observations[i, None])[0].argmax()
                    future = self.q_net_target(data.next_observations[i, None])[0, best]
                    discount = self.gamma if data.discounts is None else data.discounts[i, 0]
                    target = data.rewards[i, 0] + (0 if data.dones[i, 0] else discount * future)
                error = (self.q_net(data.observations[i, None])[0, data.actions[i, 0]] - target).abs()
                loss += (error**2 / 2 if error < 1 else error - 0.5) / batch_size
            self.policy.optimizer.zero_grad()
            loss.backward()
            th.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
            self.policy.optimizer.step()


@pytest.mark.parametrize(("dueling", "n_steps"), [(False, 1), (True, 3)])
def test_double_equals_a_naive_reference(dueling, n_steps):
    settings = dict(train_freq=1, n_steps=n_steps, batch_size=4, max_grad_norm=0.5)
    model = make(dueling=dueling, **settings).learn(320)
    reference = make(
        cls=NaiveDouble, policy=policies.MlpPolicy if dueling else "MlpPolicy", **settings
    ).learn(320)
    assert_same_weights(model, reference, atol=2e-5)


@pytest.mark.parametrize(("ours", "stock"), PAIRS)
def test_signature_extends_the_stock_one(ours, stock):
    def positional(cls):
        parameters = inspect.signature(cls).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is not p.KEYWORD_ONLY]

    assert issubclass(ours, stock)
    assert positional(ours) == positional(stock)
    assert make(cls=ours).learn(callback=lambda *_: False)._total_timesteps == 100_000


@pytest.mark.parametrize("n_steps", [1, 3])
def test_learns_the_true_value_under_a_time_limit(n_steps):
    env = gym.wrappers.TransformObservation(Counter(truncate=True), np.zeros_like, None)
    model = make(env, gamma=0.8, n_steps=n_steps, train_freq=1, learning_rate=1e-2, target_update_interval=10)
    assert model.learn(600).q_values(np.zeros(2)) == pytest.approx([5, 5, 5], abs=0.1)


def test_q_values_and_their_parts():
    model = make().learn(50)
    batch = np.random.default_rng(0).normal(size=(5, 4))
    q_values = model.q_values(batch)
    value, advantage = model.value_and_advantage(batch)
    *trunk, head = model.q_net.q_net
    hidden = th.nn.Sequential(*trunk)(th.tensor(batch, dtype=th.float32))
    assert value == pytest.approx(head.value(hidden[:, :32])[:, 0].detach().numpy(), abs=1e-6)
    assert value[:, None] + advantage == pytest.approx(q_values, abs=1e-6)
    assert model.q_values(batch[0]) == pytest.approx(q_values[0], abs=1e-6)
    assert model.predict(batch, deterministic=True)[0].tolist() == q_values.argmax(axis=1).tolist()
    with pytest.raises(ValueError, match="dueling=False"):
        make(dueling=False).value_and_advantage(batch)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (ExponentialSchedule(1.0, 0.1, 50), 0.1 + 0.9 * math.exp(-2)),
        (lambda remaining: 0.3 + remaining / 2, 0.3),
    ],
)
def test_exploration_schedules_apply_and_are_saved(schedule, expected, tmp_path):
    make(exploration_schedule=schedule).save(tmp_path / "model")
    model = DoubleDuelingDQN.load(tmp_path / "model", "CartPole-v1").learn(100)
    assert model.exploration_rate == pytest.approx(expected)


def test_metrics_reach_the_log(tmp_path):
    model = make(prioritized_replay=True)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(200, log_interval=1)
    header = (tmp_path / "progress.csv").read_text().splitlines()[0].split(",")
    names = "loss q_mean td_error grad_norm double_reduction action_disagreement priority_beta n_updates"
    assert {f"train/{name}" for name in names.split()} <= set(header)


def test_noise_explores_but_not_when_deterministic():
    model, obs = make(Counter(), noisy=True), np.array([50, 50])
    assert len({int(model.predict(obs)[0]) for _ in range(100)}) > 1
    assert {int(model.predict(obs, deterministic=True)[0]) for _ in range(20)} == {
        model.q_values(obs).argmax()
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(env="Pendulum-v1"), "needs a Discrete action space"),
        (dict(env=Sampled(spaces.Discrete(2), spaces.MultiDiscrete([2, 2]))), "MultiDiscrete"),
        (dict(env="MiniPong-v9"), "Did you mean 'MiniPong-v0'"),
        (dict(loss="l2"), 'loss must be "huber" or "mse"'),
        (dict(loss="mse", cls=DoubleDuelingQRDQN), "expectiles"),
        (dict(double="false"), "double must be True or False"),
        (dict(compile="yes"), "compile must be"),
        (dict(gamma=1.5), "gamma must be a number from 0 to 1"),
        (dict(learning_rate="1e-4"), "learning_rate must be"),
        (dict(learning_rate=math.nan), "learning_rate must be"),
        (dict(buffer_size=10**12), "buffer_size must be a whole number from 1 to"),
        (dict(n_steps=0), "n_steps must be"),
        (dict(train_freq=0), "train_freq must be"),
        (dict(exploration_schedule=0.1), "exploration_schedule must be"),
        (dict(policy="CnnPolicy"), "three axes"),
        (dict(replay_buffer_kwargs={"n_steps": 3}), "to the model"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        make(**arguments)
