"""Files: what they keep, and that no failure destroys one."""

import errno
import io
import multiprocessing
import os
import pickle
import random
import signal
import time
import warnings
import zipfile

import numpy as np
import pytest
from sb3_contrib import QRDQN
from stable_baselines3 import DQN, PPO, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv

from sb3_double_dueling import DoubleDuelingDQN, DoubleDuelingQRDQN, load_model
from sb3_double_dueling.replay import buffer as buffer_module
from tests.helpers import Counter, assert_same_weights, make

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals and resource limits")


def steps_in_buffer(path):
    model = make()
    model.load_replay_buffer(path)
    return model.replay_buffer.size()


#: For each method that writes, a function that reads the file and gives the steps it holds.
KINDS = {
    "save": lambda path: DoubleDuelingDQN.load(path).num_timesteps,
    "save_replay_buffer": steps_in_buffer,
    "save_checkpoint": lambda path: DoubleDuelingDQN.load_checkpoint(
        path, "CartPole-v1"
    ).replay_buffer.size(),
}


@posix_only
@pytest.mark.parametrize("method", KINDS)
def test_fifty_kills_leave_the_older_or_the_newer_file(method, tmp_path):
    older, newer = make().learn(24), make().learn(48)
    getattr(older, method)(tmp_path / "file")
    context, rng = multiprocessing.get_context("fork"), random.Random(0)

    def keep_saving(started):
        while True:
            for model in (newer, older):
                getattr(model, method)(tmp_path / "file")
                started.value = 1

    for _ in range(50):
        started = context.RawValue("b", 0)
        process = context.Process(target=keep_saving, args=(started,))
        process.start()
        while not started.value and process.is_alive():
            time.sleep(0.001)
        time.sleep(rng.random() * 0.02)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert KINDS[method](tmp_path / "file") in (24, 48)
    assert list(tmp_path.glob(".*.partial")), "no kill came in the middle of a write"


@posix_only
@pytest.mark.parametrize("method", KINDS)
def test_running_out_of_room_leaves_the_older_file(method, tmp_path):
    import resource

    getattr(make().learn(24), method)(tmp_path / "file")
    newer, limits = make().learn(48), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (next(tmp_path.iterdir()).stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(OSError) as raised:
            getattr(newer, method)(tmp_path / "file")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert KINDS[method](tmp_path / "file") == 24
    assert len(list(tmp_path.iterdir())) == 1


def test_a_failed_policy_save_leaves_the_older_file(tmp_path):
    policy = make().policy
    policy.save(tmp_path / "policy.pt")
    before = (tmp_path / "policy.pt").read_bytes()
    policy.optimizer_kwargs["unpicklable"] = lambda: None
    with pytest.raises((pickle.PicklingError, AttributeError)):
        policy.save(tmp_path / "policy.pt")
    assert (tmp_path / "policy.pt").read_bytes() == before


@pytest.mark.parametrize("name", ["run_0.99", "run.best", "run", "new folder/run"])
def test_one_name_serves_all_three_files(name, tmp_path):
    model = make().learn(24)
    for method in KINDS:
        getattr(model, method)(str(tmp_path / name))
    assert [read(tmp_path / name) for read in KINDS.values()] == [24, 24, 24]


@pytest.mark.parametrize("method", KINDS)
def test_open_files_work(method, tmp_path):
    with open(tmp_path / "file", "wb") as file:
        getattr(make().learn(24), method)(file)
    assert KINDS[method](io.BytesIO((tmp_path / "file").read_bytes())) == 24


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("dueling", [False, True])
def test_switches_survive(double, dueling, tmp_path):
    model = make(double=double, dueling=dueling, loss="mse").learn(24)
    model.save(tmp_path / "model")
    loaded = DoubleDuelingDQN.load(tmp_path / "model", make_vec_env("CartPole-v1", 3))
    assert (loaded.double, loaded.dueling, loaded.loss) == (double, dueling, "mse")
    assert_same_weights(model, loaded)
    assert loaded.learn(36).replay_buffer.rewards.shape[1] == 3


@pytest.mark.parametrize(("stock", "ours"), [(DQN, DoubleDuelingDQN), (QRDQN, DoubleDuelingQRDQN)])
def test_a_stock_file_loads_as_it_was_trained(stock, ours, tmp_path):
    make(cls=stock, n_steps=np.int64(3)).learn(40).save(tmp_path / "stock")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = load_model(tmp_path / "stock", "CartPole-v1")
        model.set_random_seed(0)  # as SB3's load does
        model.learn(40)
    assert (type(model), model.double, model.dueling, model.replay_buffer.n_steps) == (ours, False, False, 3)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*n_steps")  # SB3's own, about the file that it wrote
        assert_same_weights(
            model, stock.load(tmp_path / "stock", make_vec_env("CartPole-v1")).learn(40), atol=1e-5
        )
    doubled = ours.load(tmp_path / "stock", "CartPole-v1", double=True).learn(40)
    assert "train/double_reduction" in doubled.logger.name_to_value


@pytest.mark.parametrize("source", [DQN, DoubleDuelingDQN])
@pytest.mark.parametrize("buffer_size", [10, 500, 900])
def test_a_loaded_buffer_takes_the_models_settings_and_drops_nothing(source, buffer_size, tmp_path):
    make(Counter(), source).learn(24).save_replay_buffer(tmp_path / "buffer")
    model = make(Counter(), n_steps=3, gamma=0.5, buffer_size=buffer_size)
    model.load_replay_buffer(tmp_path / "buffer")
    assert (model.replay_buffer.size(), model.replay_buffer.buffer_size) == (24, max(buffer_size, 24))
    assert model.replay_buffer._get_samples(np.array([0, 5, 6])).rewards[:, 0].tolist() == [1.75, 1.5, 1]


def test_a_her_buffer_loads(tmp_path):
    def her():
        return make(BitFlippingEnv(4), policy="MultiInputPolicy", replay_buffer_class=HerReplayBuffer)

    her().learn(28).save_replay_buffer(tmp_path / "buffer")
    model = her()
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.learn(24).replay_buffer.size() == 52


@pytest.mark.parametrize("method", KINDS)
def test_damaged_foreign_and_newer_files_are_refused(method, tmp_path, monkeypatch):
    getattr(make().learn(24), method)(tmp_path / "file")
    path = next(tmp_path.iterdir())
    whole = path.read_bytes()
    for content in (
        whole[: len(whole) // 2],
        whole[:-9],
        b"",
        b"steps,reward\n1,2\n",
        b"count,reward\n1,2\n",
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="cut short or damaged"):
            KINDS[method](path)
    with pytest.raises(FileNotFoundError, match="no file"):
        KINDS[method](tmp_path / "absent")
    with monkeypatch.context() as patch:
        patch.setattr("sb3_double_dueling.sb3.archive.FORMAT_VERSION", 99)
        patch.setattr(buffer_module, "FORMAT_VERSION", 99)
        getattr(make().learn(24), method)(path)
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        KINDS[method](path)


def test_the_wrong_kind_of_file_or_setting_is_refused(tmp_path):
    model = make().learn(24)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    PPO("MlpPolicy", "CartPole-v1").save(tmp_path / "ppo")
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("cat.png", "")
    for call, message in [
        (lambda: DoubleDuelingDQN.load(tmp_path / "model", gama=0.9), "Did you mean 'gamma'"),
        (lambda: DoubleDuelingDQN.load(tmp_path / "model", dueling=False), "trained with dueling=True"),
        (lambda: DoubleDuelingQRDQN.load(tmp_path / "model"), r"DoubleDuelingDQN\.load"),
        (lambda: load_model(tmp_path / "ppo"), "not a DQN or QR-DQN"),
        (lambda: load_model(tmp_path / "photos"), "no SB3 model"),
        (lambda: DoubleDuelingDQN.load_checkpoint(tmp_path / "model.zip", "CartPole-v1"), "not a checkpoint"),
        (lambda: DoubleDuelingDQN.load(tmp_path / "model", "CartPole-v1").resume(), "different run"),
        (lambda: make(Counter()).load_replay_buffer(tmp_path / "buffer"), "observation_space"),
        (lambda: make(action_masking=True).load_replay_buffer(tmp_path / "buffer"), "no action masks"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_files_hold_nothing_that_ties_them_to_a_device(tmp_path):
    make().learn(24).save(tmp_path / "model")
    (group,) = DoubleDuelingDQN.load(tmp_path / "model").policy.optimizer.param_groups
    assert (group["capturable"], group["fused"], group["lr"]) == (False, None, 1e-3)
