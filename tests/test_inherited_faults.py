"""Inputs on which SB3's DQN gives a wrong result. Those about files are in test_saving.py."""

import math
import warnings
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_double_dueling import DoubleDuelingDQN, DoubleDuelingQRDQN
from sb3_double_dueling.training.outputs import NonFiniteError
from tests.helpers import Counter, Sampled, assert_same_weights, image, make, weights


def assert_really_happened(model):
    """In a Counter env with gamma 1, a return is the number of steps between two states of one episode."""
    data = model.replay_buffer.sample(3000)
    moved = data.next_observations - data.observations
    assert (moved[:, 0] == 0).all()
    assert th.equal(moved[:, 1], data.rewards[:, 0])
    assert th.equal(data.dones[:, 0] == 1, data.next_observations[:, 1] == 7)


def stop_at(step):
    return lambda local, _: local["self"].num_timesteps != step


def fail(local, _):
    if local["self"].num_timesteps == 19:
        raise KeyboardInterrupt
    return True


def interrupt(model):
    with pytest.raises(KeyboardInterrupt):
        model.learn(20, fail, reset_num_timesteps=False)


DISTURBANCES = {
    "a second learn": lambda model, env: model.learn(4),
    "set_env": lambda model, env: model.set_env(Counter()),
    "a stop": lambda model, env: model.learn(20, stop_at(14), reset_num_timesteps=False),
    "an exception": lambda model, env: interrupt(model),
    "a reset of the VecEnv": lambda model, env: model.get_env().reset(),
    "evaluating on the inner env": lambda model, env: evaluate_policy(model, env, 1),
    "an EvalCallback on the inner env": lambda model, env: model.learn(
        12, EvalCallback(env, eval_freq=5, n_eval_episodes=1, verbose=0), reset_num_timesteps=False
    ),
    "set_env from a callback": lambda model, env: model.learn(
        12, lambda *_: model.num_timesteps != 17 or not model.set_env(Counter()), reset_num_timesteps=False
    ),
    "an EvalCallback on the training env": lambda model, env: model.learn(
        12,
        EvalCallback(model.get_env(), eval_freq=5, n_eval_episodes=1, verbose=0),
        reset_num_timesteps=False,
    ),
}


@pytest.mark.parametrize("buffer_class", [None, NStepReplayBuffer])
@pytest.mark.parametrize("disturb", DISTURBANCES.values(), ids=DISTURBANCES)
def test_every_stored_transition_really_happened(disturb, buffer_class):
    env = Monitor(Counter())
    model = make(env, gamma=1, n_steps=3, replay_buffer_class=buffer_class).learn(12)
    disturb(model, env)
    assert_really_happened(model.learn(12, reset_num_timesteps=False))


@pytest.mark.parametrize("step", [14, 26, 28])
def test_a_stop_loses_nothing(step):
    stopped = make().learn(60, stop_at(step))
    assert stopped.replay_buffer.size() == stopped.num_timesteps == step
    assert_same_weights(stopped.resume(), make().learn(60))


def test_a_reset_to_the_same_observation_is_a_boundary():
    model = (
        make(gym.wrappers.TransformObservation(Counter(99), np.zeros_like, None), n_steps=3, gamma=1)
        .learn(4)
        .learn(4)
    )
    assert model.replay_buffer._get_samples(np.arange(8)).rewards[:, 0].tolist() == [3, 3, 2, 1] * 2


def first_return(model):
    return model.replay_buffer._get_samples(np.array([0])).rewards.item()


def test_changed_returns_apply(tmp_path):
    model = make(Counter(), n_steps=2).learn(24)
    model.save(tmp_path / "model")
    model.gamma, model.n_steps = 0.5, 3
    assert first_return(model.learn(4, reset_num_timesteps=False)) == 1.75
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loaded = DoubleDuelingDQN.load(
            tmp_path / "model", Counter(), gamma=0.5, n_steps=5, stats_window_size=2
        )
    assert first_return(loaded.learn(24)) == 1.9375
    assert loaded.ep_info_buffer.maxlen == 2


def test_other_changed_settings_apply():
    model = make(Counter()).learn(40)
    model.learning_rate, model.exploration_final_eps, model.train_freq, model.buffer_size = 0.0, 0.5, 10, 25
    model.prioritized_replay = True
    before, updates = deepcopy(model.q_net.state_dict()), model._n_updates
    model.learn(20, reset_num_timesteps=False)
    assert_same_weights(model.q_net.state_dict(), before)
    assert (model.exploration_rate, model._n_updates - updates, model.replay_buffer.size()) == (0.5, 2, 25)
    assert len(set(model.replay_buffer.priorities()[0])) > 2
    model.dueling = False
    with pytest.raises(ValueError, match="dueling=False, but"):
        model.learn(4)


def test_models_that_share_a_buffer_keep_their_own_settings():
    first, second = make(Counter(), prioritized_replay=True), make(Counter(), gamma=0.5, n_steps=3)
    second.replay_buffer = first.learn(24).replay_buffer
    priorities = first.replay_buffer.priorities()[0].copy()
    assert first_return(second.learn(24)) == 1.75
    assert np.array_equal(first.replay_buffer.priorities()[0][:24], priorities)
    assert first_return(first.learn(24)) == 1


def test_n_steps_with_dict_observations():
    space = spaces.Dict(both=Counter().observation_space)
    env = gym.wrappers.TransformObservation(Counter(), lambda obs: {"both": obs}, space)
    assert first_return(make(env, policy="MultiInputPolicy", n_steps=3, gamma=0.5).learn(24)) == 1.75


def test_qrdqn_keeps_optimizer_kwargs():
    model = make(cls=DoubleDuelingQRDQN, policy_kwargs={"optimizer_kwargs": {"weight_decay": 0.25}})
    assert (model.policy.optimizer.defaults["weight_decay"], model.policy.optimizer.defaults["eps"]) == (
        0.25,
        0.01 / 8,
    )


@pytest.mark.parametrize("cls", [DoubleDuelingDQN, DoubleDuelingQRDQN])
@pytest.mark.parametrize("buffer_class", [None, ReplayBuffer])
def test_actions_that_do_not_start_at_zero(cls, buffer_class):
    env = Sampled(spaces.Discrete(1), spaces.Discrete(3, start=-1))
    model = make(
        env, cls, gamma=0, train_freq=1, exploration_fraction=1, replay_buffer_class=buffer_class
    ).learn(150)
    assert model.predict(0, deterministic=True)[0] == model.policy.predict(0)[0] == -1


@pytest.mark.parametrize(
    "space",
    [
        lambda start: spaces.Discrete(4, start=start),
        lambda start: spaces.MultiDiscrete([2, 3], start=[start, -start]),
    ],
)
@pytest.mark.parametrize("in_dict", [False, True])
def test_observations_that_do_not_start_at_zero(space, in_dict):
    def run(start):
        env = Sampled(spaces.Dict(x=space(start)) if in_dict else space(start))
        return make(env, policy="MultiInputPolicy" if in_dict else "MlpPolicy").learn(40)

    assert_same_weights(run(0), run(5))


def test_one_coin_per_env():
    model, obs = make(Counter()), np.ones((64, 2))
    model.exploration_rate = 0.5
    greedy = model.predict(obs, deterministic=True)[0]
    explored = [(model.predict(obs)[0] != greedy).mean() for _ in range(30)]
    assert 0.1 < min(explored) <= max(explored) < 0.6  # a third, where one coin gives 0 or two thirds


def test_the_first_action_uses_the_initial_epsilon():
    env = make_vec_env(Counter, 64)
    assert set(
        make(env, learning_starts=0, target_update_interval=64).learn(1).replay_buffer.actions[0, :, 0]
    ) == {0, 1, 2}


def test_a_linear_learning_rate_never_turns_negative():
    model = make(learning_rate=lambda remaining: remaining, train_freq=16).learn(40)
    assert model.policy.optimizer.param_groups[0]["lr"] == 0


class Spoiled(gym.Wrapper):
    def __init__(self, what, value):
        super().__init__(Counter())
        self.what, self.value, self.steps = what, value, 0

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.steps += 1
        if self.steps == 35:  # an episode's last step
            obs, reward = (obs * self.value, reward) if self.what == "observation" else (obs, self.value)
        return obs, reward, *rest


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    ("what", "value"), [("reward", math.nan), ("reward", math.inf), ("observation", math.nan)]
)
def test_a_non_finite_value_is_stopped(what, value, normalize):
    envs = iter([Counter(), Spoiled(what, value)])
    env = make_vec_env(lambda: next(envs), 2)
    model = make(VecNormalize(env) if normalize else env, gamma=1, n_steps=2)
    with pytest.raises(NonFiniteError, match=rf"Env 1 \(<Counter.*non-finite {what} at step 70"):
        model.learn(100)
    model.learn(40, reset_num_timesteps=False)
    assert all(value.isfinite().all() for value in weights(model).values())
    assert_really_happened(model)


@pytest.mark.parametrize("optimizer", [th.optim.Adam, th.optim.RMSprop])
def test_a_non_finite_gradient_is_not_applied(optimizer):
    model = make(policy_kwargs={"optimizer_class": optimizer}, prioritized_replay=True).learn(40)
    model.replay_buffer.rewards[:] = math.nan
    before, moments = weights(model), deepcopy(model.policy.optimizer.state_dict()["state"])
    with pytest.raises(NonFiniteError, match="gradient was not finite"):
        model.train(2, 8)
    th.testing.assert_close(model.policy.optimizer.state_dict()["state"], moments, rtol=0, atol=0)
    assert_same_weights(model, before)
    assert np.isfinite(model.replay_buffer.priorities()[0]).all()


def test_a_non_finite_first_observation_spares_the_statistics():
    env = VecNormalize(
        make_vec_env(lambda: gym.wrappers.TransformObservation(Counter(), lambda obs: obs * np.nan, None))
    )
    with pytest.raises(NonFiniteError):
        make(env).learn(1)
    assert np.isfinite(env.obs_rms.mean).all()


def test_a_non_finite_learning_rate_is_refused():
    with pytest.raises(ValueError, match="schedule gave nan"):
        make(learning_rate=lambda remaining: 1e-3 if remaining == 1 else math.nan).learn(40)


def test_terminal_observations_are_not_clipped_by_vec_normalize():
    env = gym.wrappers.TransformObservation(Counter(), lambda obs: obs * (1000 if obs[1] == 7 else 1), None)
    model = make(VecNormalize(VecFrameStack(make_vec_env(lambda: env), 2))).learn(8)
    assert model.replay_buffer.next_observations[6, 0].tolist() == [1, 6, 1000, 7000]


@pytest.mark.parametrize("cls", [DoubleDuelingDQN, DoubleDuelingQRDQN])
def test_the_callers_arguments_are_left_alone(cls):
    arguments = {
        "policy_kwargs": {"normalize_images": False, "features_extractor_kwargs": {"features_dim": 8}},
        "replay_buffer_kwargs": {"handle_timeout_termination": True},
    }
    before = deepcopy(arguments)
    make(Sampled(image(1, 36, 36)), cls, "CnnPolicy", n_steps=3, **arguments)
    assert arguments == before


def test_set_parameters_leaves_its_source_alone():
    parameters = make().learn(40).get_parameters()
    before = deepcopy(parameters["policy.optimizer"]["state"])
    other = make()
    other.set_parameters(parameters)
    other.learn(40)
    th.testing.assert_close(parameters["policy.optimizer"]["state"], before, rtol=0, atol=0)
