"""The collector and the settings, with no model around them."""

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_double_dueling.replay import TransitionBuffer
from sb3_double_dueling.training.collector import Collector
from sb3_double_dueling.training.settings import Settings
from tests.helpers import Counter


@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize])
def test_it_stores_what_the_env_did(wrap):
    env, collector = wrap(make_vec_env(lambda: Counter(3))), Collector()
    buffer = TransitionBuffer(9, env.observation_space, env.action_space)
    collector.use(env)
    collector.reset(buffer)
    for number in range(4):
        collector.store(buffer, collector.step(np.array([2]), np.array([2]), number, masking=False))
    assert buffer.observations[:4, 0].tolist() == [[1, 0], [1, 1], [1, 2], [2, 0]]
    assert buffer.next_observations[:4, 0] == pytest.approx(
        np.array([[1, 1], [1, 2], [1, 3], [2, 1]]), abs=1e-5
    )
    assert (buffer.dones[:4, 0].tolist(), collector.must_reset()) == ([0, 0, 1, 0], False)
    env.reset()
    assert collector.must_reset()


def test_settings_are_checked_and_converted():
    settings = Settings(buffer_size=1e5, train_freq=[2, "episode"], double=np.True_)
    assert (repr(settings.buffer_size), settings.train_freq.unit.value, settings.double) == (
        "100000",
        "episode",
        True,
    )
    for name, value in [
        ("gamma", "0.9"),
        ("batch_size", True),
        ("n_steps", 2.5),
        ("train_freq", (1, "steps")),
    ]:
        with pytest.raises(ValueError, match=f"{name} must be"):
            Settings(**{name: value})
