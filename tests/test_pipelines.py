"""The model in the places where SB3's DQN works."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common import callbacks
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_double_dueling import DoubleDuelingDQN, policies
from sb3_double_dueling.replay import TransitionBuffer
from tests.helpers import Counter, Sampled, assert_same_weights, image, make

OFF = {"double": False, "dueling": False}
SETUPS = {
    "VecNormalize": lambda: dict(env=VecNormalize(make_vec_env("CartPole-v1"), clip_obs=1e6), n_steps=2),
    "VecFrameStack": lambda: dict(env=VecFrameStack(make_vec_env("CartPole-v1"), 3)),
    "VecMonitor": lambda: dict(env=VecMonitor(make_vec_env(Counter, wrapper_class=lambda env: env.env))),
    "Discrete observations": lambda: dict(env="FrozenLake-v1"),
    "images": lambda: dict(env="MiniPong-v0", policy="CnnPolicy", learning_rate=1e-5),
    "Dict": lambda: dict(env=BitFlippingEnv(4), policy="MultiInputPolicy"),
    "HER": lambda: dict(
        env=BitFlippingEnv(4), policy="MultiInputPolicy", replay_buffer_class=HerReplayBuffer
    ),
    "stock buffer": lambda: dict(replay_buffer_class=ReplayBuffer),
    "n-step buffer": lambda: dict(replay_buffer_class=NStepReplayBuffer, replay_buffer_kwargs={"n_steps": 4}),
    "episodes": lambda: dict(train_freq=(1, "episode"), gradient_steps=-1),
    "soft target": lambda: dict(tau=0.1, target_update_interval=1),
    "schedule": lambda: dict(learning_rate=lambda remaining: 1e-3 * remaining),
    "no timeouts": lambda: dict(
        env=Counter(truncate=True), replay_buffer_kwargs={"handle_timeout_termination": False}
    ),
    "RMSprop": lambda: dict(policy_kwargs={"optimizer_class": th.optim.RMSprop}),
    "AdamW": lambda: dict(policy_kwargs={"optimizer_class": th.optim.AdamW}),
    "amsgrad": lambda: dict(policy_kwargs={"optimizer_kwargs": {"amsgrad": True}}),
    "weight decay": lambda: dict(
        policy_kwargs={"optimizer_kwargs": {"weight_decay": 0.1, "betas": (0.5, 0.9)}}
    ),
}


@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_trains_as_the_stock_class_does(setup):
    model = make(**setup(), **OFF).learn(120)
    assert_same_weights(model, make(**setup(), cls=DQN).learn(120), atol=2e-5)


def test_worker_processes_give_the_same_run():
    def run(**kwargs):
        env = make_vec_env("sb3_double_dueling:MaxBiasMDP-v0", n_envs=2, **kwargs)
        model = make(env).learn(100)
        env.close()
        return model

    assert_same_weights(run(), run(vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}))


def test_atari_frames_are_stored_once():
    gym.register_envs(pytest.importorskip("ale_py"))
    model = make(
        VecFrameStack(make_atari_env("PongNoFrameskip-v4"), 4), policy="CnnPolicy", buffer_size=10**6
    ).learn(28)
    images, next_images = model.replay_buffer._stores[None].dump(28)
    assert len({id(frame) for stack in images + next_images for frame in stack}) <= 28 + 2
    assert np.array_equal(model.replay_buffer.next_observations[27], model._last_obs)


def test_normalised_rewards_with_channels_last_images():
    model = make(
        VecNormalize(make_vec_env(lambda: Sampled(image(20, 20, 3))), norm_obs=False), policy="CnnPolicy"
    ).learn(24)
    assert set(np.unique(model.replay_buffer.rewards)) == {0, 1}
    assert model.replay_buffer.sample(2).observations.shape == (2, 3, 20, 20)


def test_a_normalised_vector_beside_a_channels_last_image():
    space = gym.spaces.Dict(pixels=image(16, 20, 3), vector=gym.spaces.Box(5, 6, (2,)))
    env = VecNormalize(make_vec_env(lambda: Sampled(space)), norm_obs_keys=["vector"])
    model = make(env, policy="MultiInputPolicy").learn(24)
    assert (model.replay_buffer.observations["vector"][:24] >= 5).all()
    stored = model.replay_buffer.observations["pixels"][:24]
    assert np.array_equal(
        make(Sampled(space), policy="MultiInputPolicy").learn(20).replay_buffer.observations["pixels"][:20],
        stored[:20],
    )
    with pytest.raises(ValueError, match="VecNormalize last"):
        make(VecFrameStack(VecNormalize(make_vec_env("CartPole-v1")), 2)).learn(1)


def test_stock_callbacks(tmp_path):
    progress = []
    evaluation = callbacks.EvalCallback(
        Monitor(Counter()),
        callback_on_new_best=callbacks.StopTrainingOnRewardThreshold(100),
        callback_after_eval=callbacks.StopTrainingOnNoModelImprovement(100),
        eval_freq=20,
        best_model_save_path=str(tmp_path),
        verbose=0,
    )
    others = [
        callbacks.CheckpointCallback(30, str(tmp_path), save_replay_buffer=True),
        callbacks.StopTrainingOnMaxEpisodes(10),
        callbacks.LogEveryNTimesteps(10),
        callbacks.EveryNTimesteps(
            35, callbacks.ConvertCallback(lambda local, _: progress.append(local["dones"]) or True)
        ),
    ]
    model = make(Counter()).learn(1000, [evaluation, *others], progress_bar=True)
    assert (model.num_timesteps, evaluation.best_mean_reward, len(progress)) == (70, 7, 2)
    loaded = DoubleDuelingDQN.load(tmp_path / "rl_model_60_steps.zip")
    loaded.load_replay_buffer(tmp_path / "rl_model_replay_buffer_60_steps.pkl")
    assert loaded.replay_buffer.size() == 59
    assert evaluate_policy(DoubleDuelingDQN.load(tmp_path / "best_model"), Monitor(Counter()), 2) == (7, 0)


def test_callbacks_see_sb3s_locals_and_may_edit_rewards():
    def run(cls):
        names = set()

        def callback(local, _):
            names.update(local)
            local["rewards"] *= 3
            return True

        return make(Counter(), cls).learn(8, callback).replay_buffer.rewards[:8], names

    (rewards, names), (_, stock_names) = run(DoubleDuelingDQN), run(DQN)
    assert (rewards == 3).all()
    assert stock_names - names <= {"continue_training", "idx", "done", "__class__"}


def test_overrides_are_called():
    calls = []

    class Buffer(TransitionBuffer):
        def sample(self, batch_size, env=None):
            calls.append("sample")
            return super().sample(batch_size, env)

    def spy(name):
        def method(self, *args, **kwargs):
            calls.append(name)
            return getattr(DoubleDuelingDQN, name)(self, *args, **kwargs)

        return method

    names = ("predict", "_sample_action", "_store_transition", "_on_step", "train")
    model = make(
        cls=type("Mine", (DoubleDuelingDQN,), {name: spy(name) for name in names}),
        replay_buffer_class=Buffer,
        n_steps=3,
    )
    model.learn(40)
    assert [calls.count(name) for name in (*names, "sample")] == [20, 40, 40, 40, 5, 5]
    assert_same_weights(model, make(n_steps=3).learn(40), atol=1e-6)
    with pytest.raises(ValueError, match="default buffer's sampling"):
        make(replay_buffer_class=Buffer, prioritized_replay=True)


def test_a_policys_own_choice_of_action_is_played():
    class AlwaysLast(policies.MlpPolicy):
        def _predict(self, obs, deterministic=True):
            return th.full((len(obs),), 2)

    model = make(Counter(), policy=AlwaysLast, learning_starts=0, exploration_schedule=lambda _: 0).learn(8)
    assert (model.replay_buffer.actions[:8] == 2).all()


def test_a_deep_copy_trains_on_alone():
    model = make(Counter()).learn(40)
    model.set_logger(None)
    copy = deepcopy(model)
    for each in (model, copy):
        each._custom_logger = False
        np.random.seed(1)
        each.learn(40, reset_num_timesteps=False)
    assert_same_weights(model, copy)
    assert model.q_net is not copy.q_net
