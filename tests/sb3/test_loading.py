"""A loaded model goes on as its user expects: statistics, generators, names and other Pythons."""

import io
import itertools
import random
import zipfile

import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_double_dueling import DoubleDuelingDQN, load_model
from tests.helpers import assert_same_weights, make
from tests.test_released_files import FIXTURES


def saved(model, method="save"):
    getattr(model, method)(file := io.BytesIO())
    return file


def stacked():
    return VecFrameStack(make_vec_env("CartPole-v1"), 2)


@pytest.mark.parametrize("env", [lambda: "CartPole-v1", stacked, lambda: VecNormalize(stacked(), clip_obs=3)])
@pytest.mark.parametrize("through_set_env", [False, True])
def test_a_wrappers_statistics_survive_any_number_of_saves(env, through_set_env):
    trained = VecNormalize(stacked(), clip_obs=3)
    file = saved(load_model(saved(make(trained).learn(100))))
    model = load_model(file, None if through_set_env else env())
    if through_set_env:
        model.set_env(env())
    found = model.get_vec_normalize_env()
    assert (found.obs_rms.mean == trained.obs_rms.mean).all()
    assert (found.ret_rms.var, found.clip_obs) == (trained.ret_rms.var, 3)
    assert model.learn(20).get_vec_normalize_env().obs_rms.count == pytest.approx(122, abs=0.01)


def test_an_envs_own_statistics_are_kept():
    env = VecNormalize(make_vec_env("CartPole-v1"))
    env.obs_rms.update(np.full((5, 4), 7.0))
    model = load_model(saved(make(VecNormalize(make_vec_env("CartPole-v1"))).learn(40)), env)
    assert model.get_env() is env and env.obs_rms.mean == pytest.approx(7, abs=0.01)


def test_a_released_file_without_its_statistics_never_trains_or_acts_on_raw_data():
    model = load_model(saved(load_model(FIXTURES / "models_1" / "vec_normalize")), "CartPole-v1")
    for call in (model.agent, model.learn):
        with pytest.raises(ValueError, match=r"VecNormalize\.load"):
            call()


def test_saving_a_released_run_again_loses_nothing():
    model = load_model(FIXTURES / "normalized_run_1" / "model.zip")
    again = load_model(saved(model), "CartPole-v1")
    assert again.attachments == model.attachments != {}
    assert again.get_vec_normalize_env().obs_rms.count == pytest.approx(42, abs=0.01)
    assert_same_weights(again, model)


def generators():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        th.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("cls", [DoubleDuelingDQN, DQN])
def test_loading_leaves_every_generator_alone(cls):
    file, env = saved(make(cls=cls).learn(24)), make_vec_env("CartPole-v1", seed=7)
    before = generators()
    assert load_model(file, env).seed == 0
    assert generators() == before
    assert (env.reset() == make_vec_env("CartPole-v1", seed=7).reset()).all()


def test_training_in_chunks_repeats_as_a_whole_and_no_chunk_repeats_another():
    def chunks():
        file, seen = saved(make()), []
        for _ in range(3):
            model = load_model(file, "CartPole-v1").learn(20)
            seen.append(
                (model.replay_buffer.observations[0].tolist(), model.replay_buffer.actions[:20].tolist())
            )
            file = saved(model)
        return seen

    seen = chunks()
    assert seen == chunks()
    assert all(a[0] != b[0] and a[1] != b[1] for a, b in itertools.combinations(seen, 2))


@pytest.mark.parametrize("name", ["m.pt", "m.pth", "lr_0.001", "m.v2.zip", "m", "m.ZIP"])
@pytest.mark.parametrize("method", ["save", "save_replay_buffer"])
def test_files_get_the_names_that_sb3_gives_them(name, method, tmp_path):
    getattr(make(cls=DQN).learn(4), method)(tmp_path / name)
    (path,) = tmp_path.iterdir()
    stale = path.read_bytes()
    getattr(make().learn(24), method)(tmp_path / name)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() != stale


def test_the_newer_of_two_spellings_is_loaded(tmp_path):
    make().learn(4).save(tmp_path / "m.pt.zip")
    assert load_model(tmp_path / "m.pt").num_timesteps == 4
    make().learn(8).save(tmp_path / "m.pt")
    assert load_model(tmp_path / "m.pt").num_timesteps == 8


def from_another_python(file):
    other = io.BytesIO()
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(other, "w") as target:
        for name in source.namelist():
            target.writestr(name, "- Python: 3.99.1" if name == "system_info.txt" else source.read(name))
    return other


@pytest.mark.parametrize("name", ["learning_rate", "exploration_schedule", "priority_beta"])
def test_another_pythons_bytecode_is_never_run(name, monkeypatch):
    model = make(prioritized_replay=True, **{name: lambda left: 0.01}).learn(24)
    file = from_another_python(saved(model))
    monkeypatch.setattr("cloudpickle.cloudpickle._make_function", None)
    loaded = load_model(file, "CartPole-v1")
    assert np.array_equal(loaded.q_values(np.ones(4)), model.q_values(np.ones(4)))
    for each in (loaded, load_model(saved(loaded), "CartPole-v1")):
        with pytest.raises(ValueError, match=rf"{name} holds code that Python 3.99 compiled.*custom_objects"):
            each.learn(24)
    setattr(loaded, name, lambda left: 0.5)
    given = DoubleDuelingDQN.load(file, "CartPole-v1", custom_objects={name: lambda left: 0.5})
    assert loaded.learn(24)._n_updates == given.learn(24)._n_updates == 2


def test_a_network_of_another_pythons_bytecode_says_what_to_pass():
    class Mine(FlattenExtractor):
        def forward(self, observations):
            return -observations

    options = {"features_extractor_class": Mine}
    model = make(policy_kwargs=options)
    file = from_another_python(saved(model))
    with pytest.raises(ValueError, match=r"custom_objects=..policy_kwargs"):
        load_model(file)
    assert_same_weights(DoubleDuelingDQN.load(file, custom_objects={"policy_kwargs": options}), model)


def test_a_her_model_plays_without_its_env():
    env = BitFlippingEnv(4)
    model = make(env, policy="MultiInputPolicy", replay_buffer_class=HerReplayBuffer).learn(24)
    loaded, obs = load_model(saved(model)), env.reset()[0]
    assert loaded.agent().act(obs) == model.predict(obs, deterministic=True)[0]
    loaded.set_env(env)
    assert loaded.learn(24).replay_buffer.size() == 24
