"""PredictionGapCallback: when it measures, where that arrives, and that training does not notice."""

import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

from benchmarks.gap_processes import Leaky, constant, known_model
from sb3_double_dueling import (
    DoubleDuelingDQN,
    DoubleDuelingQRDQN,
    PredictionGapCallback,
    measure_prediction_gap,
)
from tests.gap.test_envs import FEW, FORKED, GlobalNoise, scaled

SMALL = {"buffer_size": 500, "learning_starts": 10, "seed": 0, "device": "cpu"}


def model_on(env="CartPole-v1", algorithm=DQN, **kwargs):
    return algorithm("MlpPolicy", env, **SMALL, **kwargs)


def steps(callback):
    return [step for step, _ in callback.history]


@pytest.mark.parametrize(
    ("n_envs", "expected"), [(1, [40, 80, 120]), (3, [42, 81, 120]), (8, [40, 80, 120, 128])]
)
def test_eval_freq_counts_env_steps(n_envs, expected):
    callback = PredictionGapCallback(eval_freq=40, **FEW)
    model_on(make_vec_env("CartPole-v1", n_envs)).learn(expected[-1], callback=callback)
    assert steps(callback) == expected


def test_the_last_measurement_is_of_the_final_weights():
    callback = PredictionGapCallback(eval_freq=40, **FEW)
    model = model_on(learning_rate=0.1).learn(40, callback=callback)
    assert [result.gap for _, result in callback.history] == [measure_prediction_gap(model, **FEW).gap]


def test_resumed_and_repeated_runs(tmp_path):
    model_on().learn(60).save(tmp_path / "model")
    model = DQN.load(tmp_path / "model", gym.make("CartPole-v1"))
    callback = PredictionGapCallback(eval_freq=40, **FEW)
    model.learn(60, callback=callback, reset_num_timesteps=False)
    model.learn(60, callback=callback, reset_num_timesteps=False)
    model.learn(48, callback=callback)
    assert steps(callback) == [80, 120, 160, 180, 40, 48]


@pytest.mark.parametrize(("stop", "expected"), [(40, [40]), (50, [40, 50])])
def test_an_early_stop_is_measured_once(stop, expected):
    class Stop(BaseCallback):
        def _on_step(self):
            return self.num_timesteps < stop

    callback = PredictionGapCallback(eval_freq=40, **FEW)
    model_on().learn(200, callback=[callback, Stop()])
    assert steps(callback) == expected


@pytest.mark.parametrize(
    ("algorithm", "env", "options"),
    [
        (DQN, GlobalNoise, {}),
        (QRDQN, lambda: VecNormalize(VecFrameStack(make_vec_env("CartPole-v1", 2), 2)), {}),
        (DQN, lambda: make_vec_env("CartPole-v1", 2, **FORKED), {}),
        (DoubleDuelingDQN, GlobalNoise, {"noisy": True}),
        (DoubleDuelingQRDQN, lambda: "CartPole-v1", {"prioritized_replay": True}),
    ],
)
def test_training_is_bit_identical(algorithm, env, options):
    def weights(callback):
        model = model_on(env(), algorithm, **options).learn(80, callback=callback)
        model.env.close()
        return th.as_tensor(model.policy.parameters_to_vector())

    callback = PredictionGapCallback(eval_freq=20, epsilon=0.2, **FEW)
    assert th.equal(weights(None), weights(callback))
    assert len(callback.history) == 4


def test_every_measurement_reaches_every_format_at_its_step(tmp_path, capsys):
    model = model_on("MountainCar-v0", DoubleDuelingDQN, gamma=0.5)  # no episode ends, so SB3 never dumps
    model.set_logger(configure(str(tmp_path), ["stdout", "log", "csv", "json", "tensorboard"]))
    callback = PredictionGapCallback(eval_freq=25, **FEW)
    model.learn(60, callback=callback)
    model.logger.close()
    gaps = [result.gap for _, result in callback.history]
    assert steps(callback) == [25, 50, 60]

    rows = [json.loads(line) for line in (tmp_path / "progress.json").read_text().splitlines()]
    for table in (pd.read_csv(tmp_path / "progress.csv"), pd.DataFrame(rows)):
        table = table.dropna(subset="gap/mean")
        assert table["time/total_timesteps"].tolist() == [25, 50, 60]
        assert table["gap/mean"].tolist() == pytest.approx(gaps)
        assert not any(name.startswith("train/") for name in table.dropna(axis=1))
    for text in (capsys.readouterr().out, (tmp_path / "log.txt").read_text()):
        assert text.count("realized") == 3

    events = EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in events.Scalars("gap/mean")] == [25, 50, 60]
    assert [event.value for event in events.Scalars("gap/mean")] == pytest.approx(gaps)
    assert [event.step for event in events.Images("gap/calibration")] == [25, 50, 60]
    layout = Layout.FromString(events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    charted = {"gap/value", "gap/advantage_spread"}
    for chart in layout.category[0].chart:
        charted.update(pattern.rstrip("$") for pattern in chart.multiline.tag)
        charted.update(tag for band in chart.margin.series for tag in (band.value, band.lower, band.upper))
    assert {"gap/predicted", "gap/low", "gap/score"} < charted < set(events.Tags()["scalars"])


def test_the_history_as_csv(tmp_path):
    callback, path = PredictionGapCallback(eval_freq=20, **FEW), tmp_path / "new" / "gap.csv"
    with pytest.raises(ValueError, match="no measurement"):
        callback.write_csv(path)
    model_on().learn(40, callback=callback)
    callback.write_csv(path)
    table = pd.read_csv(path)
    assert table["step"].tolist() == [20, 40] and "gap/value" not in table
    assert table["gap/start"].tolist() == pytest.approx([result.start_gap for _, result in callback.history])
    with pytest.raises(FileExistsError, match="overwrite=True"):
        callback.write_csv(path)
    callback.write_csv(path, overwrite=True)


@pytest.mark.parametrize(
    ("eval_env", "cause"),
    [
        (lambda env: env, "is the training env"),
        (lambda env: DummyVecEnv([lambda: env]), "is the training env"),
        (lambda env: lambda: env, "returned the training env"),
        (lambda env: Leaky(), "TransformReward"),
    ],
)
def test_a_wrong_env_is_refused_before_training(eval_env, cause):
    env = scaled(2)
    model = model_on(env)
    with pytest.raises(ValueError, match=cause):
        model.learn(100, callback=PredictionGapCallback(eval_env(env)))
    assert model.num_timesteps == 0


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(ValueError, match="eval_freq"):
        PredictionGapCallback(eval_freq=0)
    with pytest.raises(ValueError, match="n_streams"):
        PredictionGapCallback(n_streams=1)
    with pytest.raises(ValueError, match="n_eval_episodes"):
        PredictionGapCallback(n_eval_episodes=5)


def test_its_envs_are_built_once_and_closed(monkeypatch):
    closed = []
    monkeypatch.setattr(Leaky, "close", lambda env: closed.append(env))
    callback = PredictionGapCallback(lambda: Leaky(end_chance=0.5), eval_freq=20, **FEW)
    model = model_on(Leaky(end_chance=0.5)).learn(60, callback=callback)
    assert len(closed) == 2 and model.env.envs[0].unwrapped not in closed


class Masked(gym.Env):
    """One step. The actions are -1, 0 and 1, each pays its number, and 1 is illegal."""

    def __init__(self):
        self.observation_space = gym.spaces.Discrete(2, start=5)
        self.action_space = gym.spaces.Discrete(3, start=-1)

    def action_masks(self):
        return np.array([True, True, False])

    def reset(self, *, seed=None, options=None):
        return 6, {}

    def step(self, action):
        assert action in (-1, 0)
        return 5, float(action), True, False, {}


@pytest.mark.parametrize("algorithm", [DoubleDuelingDQN, DoubleDuelingQRDQN])
def test_masks_and_spaces_that_do_not_start_at_zero(algorithm):
    model = model_on(Masked(), algorithm, action_masking=True, noisy=True)
    q_values = model.q_values(6)
    result = measure_prediction_gap(model, **FEW)
    assert result.predictions == pytest.approx(q_values[:2].max(), abs=1e-6)
    assert result.realized == q_values[:2].argmax() - 1
    assert result.value == pytest.approx(model.value_and_advantage(6)[0], abs=1e-6)

    model = known_model(Masked(), constant(1, 3, 9))
    model.action_masking = True
    result = measure_prediction_gap(model, **FEW)
    assert (result.predicted, result.realized, result.advantage_spread) == (3, 0, 2)
    assert set(measure_prediction_gap(model, epsilon=1, **FEW).returns) == {-1, 0}


def test_masks_are_read_from_infos_too():
    env_id = max(name for name in gym.registry if name.startswith("Taxi-"))
    model = known_model(env_id, constant(0, 0, 0, 1, 5, 5), gamma=0)  # it would pick up where nobody waits
    assert measure_prediction_gap(model, **FEW).returns.min() == -10
    model.action_masking = True
    assert set(measure_prediction_gap(model, epsilon=0.5, n_streams=4).returns) <= {-1, 20}


def test_an_env_without_masks_is_refused_before_training():
    model = model_on(Leaky(end_chance=1))
    model.action_masking = True
    with pytest.raises(ValueError, match="action_masks"):
        model.learn(100, callback=PredictionGapCallback())
    assert model.num_timesteps == 0
