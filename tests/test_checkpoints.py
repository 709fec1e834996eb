"""A resumed run is the same run."""

import io
import itertools
import threading

import gymnasium as gym
import pytest
from gymnasium.utils import EzPickle
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_double_dueling import (
    DoubleDuelingDQN,
    DoubleDuelingQRDQN,
    ExponentialSchedule,
    RollingCheckpointCallback,
)
from sb3_double_dueling.checkpoint import latest_checkpoint
from tests.helpers import Counter, assert_same_weights, make, masked_env
from tests.test_inherited_faults import assert_really_happened


class Checkpoints(BaseCallback):
    def __init__(self, steps, hooks=("step",)):
        super().__init__()
        self.steps, self.hooks, self.files = steps, hooks, []
        for hook in ("training_start", "rollout_start", "rollout_end", "training_end"):
            setattr(self, f"_on_{hook}", lambda hook=hook: self.save(hook))

    def save(self, hook):
        if hook in self.hooks and self.model.num_timesteps in self.steps:
            self.files.append(io.BytesIO())
            self.model.save_checkpoint(self.files[-1])
        return True

    def _on_step(self):
        return self.save("step")


def assert_resumes_exactly(make_env, checkpoints, total=96, **kwargs):
    unbroken = make(make_env(), **kwargs).learn(total, checkpoints)
    assert checkpoints.files
    for file in checkpoints.files:
        resumed = type(unbroken).load_checkpoint(file, make_env(), device="cpu").resume()
        assert_same_weights(resumed, unbroken)
        for name in ("num_timesteps", "_n_updates", "_episode_num", "exploration_rate"):
            assert getattr(resumed, name) == getattr(unbroken, name)
        assert [info["r"] for info in resumed.ep_info_buffer] == [
            info["r"] for info in unbroken.ep_info_buffer
        ]
        resumed.env.close()
    unbroken.env.close()
    return unbroken


def test_from_every_hook_at_any_step():
    hooks = ("training_start", "rollout_start", "step", "rollout_end", "training_end")
    checkpoints = Checkpoints([0, 3, 29, 30, 31, 32, 96], hooks)
    settings = dict(
        learning_rate=lambda remaining: 1e-2 * remaining, exploration_fraction=0.9, buffer_size=25
    )
    unbroken = assert_resumes_exactly(lambda: "CartPole-v1", checkpoints, **settings)
    assert len(checkpoints.files) == 12
    assert_same_weights(unbroken, make(**settings).learn(96))  # saving itself changes nothing


WORKERS = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}


class Composed(gym.Env):
    """Keeps its state under names that wrappers and windows use, and in its action space's generator."""

    def __init__(self):
        self.env, self.clock = gym.make("CartPole-v1"), 0
        self.observation_space, self.action_space = self.env.observation_space, gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed)

    def step(self, action):
        self.clock += 1
        return self.env.step(action if self.clock % 3 else self.action_space.sample())


SETUPS = {
    "composed": (Composed, {}),
    **{
        name: (lambda name=name: name, {})
        for name in ("Acrobot-v1", "MountainCar-v0", "MaxBiasMDP-v0", "Corridor-v0", "DrugDosing-v0")
    },
    "MiniPong-v0": (lambda: "MiniPong-v0", {"policy": "CnnPolicy"}),
    "wrappers": (lambda: VecNormalize(VecFrameStack(make_vec_env("CartPole-v1", 3), 2)), {}),
    "workers": (lambda: make_vec_env("CartPole-v1", 2, **WORKERS), {}),
    "episodes": (lambda: "CartPole-v1", {"train_freq": (2, "episode"), "gradient_steps": -1}),
    "no seed": (lambda: "CartPole-v1", {"seed": None, "exploration_schedule": ExponentialSchedule(1, 0, 40)}),
    "HER": (
        lambda: BitFlippingEnv(4),
        {"policy": "MultiInputPolicy", "replay_buffer_class": HerReplayBuffer},
    ),
}


@pytest.mark.parametrize(("make_env", "settings"), SETUPS.values(), ids=SETUPS)
def test_envs_and_settings(make_env, settings):
    assert_resumes_exactly(make_env, Checkpoints([42]), **settings)


OPTIONS = {
    "double": False,
    "dueling": False,
    "prioritized_replay": True,
    "action_masking": True,
    "noisy": True,
    "n_steps": 3,
    "mixed_precision": True,
    "cls": DoubleDuelingQRDQN,
    "exploration_schedule": ExponentialSchedule(1, 0.1, 20),
    "loss": "mse",
}


@pytest.mark.parametrize(
    "pair", [pair for pair in itertools.combinations(OPTIONS, 2) if pair != ("cls", "loss")], ids="+".join
)
def test_options_combine_pairwise(pair, monkeypatch):
    monkeypatch.setattr("sb3_double_dueling.sb3.base.DoubleDuelingBase._has_bfloat16", lambda self: True)
    settings = {name: OPTIONS[name] for name in pair}
    make_env = masked_env if "action_masking" in pair else Counter
    model = assert_resumes_exactly(make_env, Checkpoints([30]), total=48, **settings)
    model.save(file := io.BytesIO())
    loaded = type(model).load(file, device="cpu")
    assert_same_weights(loaded, model)
    assert all(getattr(loaded, name) == value for name, value in settings.items() if name != "cls")


class Unpicklable(Counter):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Forgetful(Counter, EzPickle):
    def __init__(self):
        Counter.__init__(self)
        EzPickle.__init__(self)


@pytest.mark.parametrize("env_class", [Unpicklable, Forgetful])
def test_an_env_that_cannot_be_captured_starts_a_clean_episode(env_class):
    checkpoints = Checkpoints([31])
    make(VecNormalize(make_vec_env(env_class)), gamma=1, n_steps=3).learn(60, checkpoints)
    model = DoubleDuelingDQN.load_checkpoint(checkpoints.files[0], VecNormalize(make_vec_env(env_class)))
    assert model.env.obs_rms.count == pytest.approx(32, abs=0.01)
    model.resume()
    assert model.replay_buffer.size() == 60
    assert model.replay_buffer.observations[30:32, 0, 1].tolist() == [2, 0]
    assert_really_happened(model)


def test_a_different_env_is_noticed():
    checkpoints = Checkpoints([31])
    make(Counter(), gamma=1).learn(60, checkpoints)
    (file,) = checkpoints.files
    with pytest.raises(ValueError, match="without VecNormalize"):
        DoubleDuelingDQN.load_checkpoint(file, VecNormalize(make_vec_env(Counter)))
    with pytest.raises(ValueError, match="has 1 envs, not 2"):
        DoubleDuelingDQN.load_checkpoint(file, make_vec_env(Counter, 2))
    with pytest.warns(UserWarning, match="built differently"):
        assert_really_happened(
            DoubleDuelingDQN.load_checkpoint(file, gym.wrappers.TimeLimit(Counter(), 99)).resume()
        )


def test_wrappers_statistics_survive_an_env_that_cannot_be_captured():
    model = make(gym.wrappers.NormalizeObservation(Forgetful())).learn(4)
    model.save_checkpoint(file := io.BytesIO())
    DoubleDuelingDQN.load_checkpoint(file, env := gym.wrappers.NormalizeObservation(Forgetful()))
    assert env.obs_rms.count == pytest.approx(5, abs=0.01)


def test_changed_settings_apply_to_a_checkpoint():
    model = make().learn(100_000, lambda *_: False)
    model.save_checkpoint(file := io.BytesIO())
    with pytest.warns(UserWarning, match="built differently"):
        loaded = DoubleDuelingDQN.load_checkpoint(
            file, gym.make("CartPole-v1", max_episode_steps=5), compile=False, buffer_size=900
        )
    assert loaded.learn(12).replay_buffer.timeouts.sum() == 2
    assert (model.backend.name, loaded.backend.name) == ("onnxruntime", "eager")
    assert loaded.replay_buffer.buffer_size == 900


def test_the_callback_keeps_the_last_few(tmp_path):
    def env():
        return make_vec_env("CartPole-v1", 2)

    unbroken = make(env()).learn(112, RollingCheckpointCallback(24, tmp_path, keep=2))
    assert {path.name for path in tmp_path.iterdir()} == {
        "checkpoint_72_steps.ckpt",
        "checkpoint_96_steps.ckpt",
    }
    resumed = DoubleDuelingDQN.load_checkpoint(latest_checkpoint(tmp_path), env(), device="cpu")
    assert_same_weights(resumed.resume(RollingCheckpointCallback(24, tmp_path)), unbroken)
    with pytest.raises(ValueError, match="later timestep than this run"):
        make(env()).learn(112, RollingCheckpointCallback(24, tmp_path))


@pytest.mark.parametrize("env", [lambda: "CartPole-v1", lambda: make_vec_env("CartPole-v1", 3)])
def test_a_models_own_statistics(env):
    options = {"normalize_observations": True, "normalize_rewards": True}
    assert_resumes_exactly(env, Checkpoints([42, 81]), total=200, **options)
