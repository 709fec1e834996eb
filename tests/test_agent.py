"""An agent against what it replaces: SB3's chain of Vec wrappers, and the model's own Q-values."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecExtractDictObs,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
)

from sb3_double_dueling import Agent, DoubleDuelingDQN, DoubleDuelingQRDQN
from tests.helpers import Masked, Sampled, image, make

FIXTURES = Path(__file__).parent / "fixtures"
VECTOR = Box(-3, 9, (3,))


def case(space, wrap=lambda env: env, policy="MlpPolicy", **options):
    return space, wrap, {"policy": policy} | options


def stacked(env):
    return VecFrameStack(env, 3)


CASES = {
    "float64": case(Box(-3, 9, (2, 3), np.float64), lambda env: VecNormalize(stacked(env), clip_obs=1.5)),
    "discrete": case(Discrete(5, start=-2), cls=DoubleDuelingQRDQN),
    "multi": case(MultiDiscrete([3, 2], start=[1, -1]), noisy=True),
    "inside": case(VECTOR, stacked, normalize_observations=True, normalize_rewards=True),
    "image": case(image(12, 10, 3), stacked, "CnnPolicy"),
    "deep stack": case(image(10, 10, 4), lambda env: VecFrameStack(env, 4), "CnnPolicy"),
    "channels first": case(image(1, 12, 10), stacked, "CnnPolicy"),
    "transposed first": case(image(12, 10, 1), lambda env: stacked(VecTransposeImage(env)), "CnnPolicy"),
    "normalized image": case(image(6, 5, 1), VecNormalize),
    "extracted": case(Dict(a=VECTOR, b=Discrete(2)), lambda env: stacked(VecExtractDictObs(env, "a"))),
    "dict": case(
        Dict(view=image(12, 10, 1), speed=VECTOR),
        lambda env: VecNormalize(stacked(env), norm_obs_keys=["speed"]),
        "MultiInputPolicy",
    ),
    "scalars": case(
        Dict(x=Box(0, 1, ()), n=Discrete(3, start=1), on=MultiBinary(2)), policy="MultiInputPolicy"
    ),
}


class Reusing(Sampled):
    """Writes each observation over the last, and keeps it where a test can see it."""

    def keep(self, obs):
        if isinstance(getattr(self, "obs", None), np.ndarray):
            self.obs[...] = obs
        else:
            self.obs = obs
        return self.obs

    def reset(self, **kwargs):
        return self.keep(super().reset(**kwargs)[0]), {}

    def step(self, action):
        obs, *rest = super().step(action)
        return self.keep(obs), *rest


def trained(name):
    space, wrap, options = CASES[name]
    raw = Reusing(space, Discrete(3, start=4))
    model = make(wrap(DummyVecEnv([lambda: raw])), **options).learn(40)
    if normalizer := model.get_vec_normalize_env():
        normalizer.training = False
    return model, raw


def reference(model, raw, steps=30):
    """Each raw observation, whether it starts an episode, and the model's action and Q-values there."""
    obs, done = model.env.reset(), True
    for _ in range(steps):
        action = model.predict(obs, deterministic=True)[0]
        yield raw.obs, done, action[0], model.q_values(obs)[0]
        obs, _, (done,), _ = model.env.step(action)


def batch_of(obs, size=1):
    if isinstance(obs, dict):
        return {key: batch_of(part, size) for key, part in obs.items()}
    return np.repeat(np.asarray(obs)[None], size, axis=0)


@pytest.mark.parametrize("name", CASES)
def test_an_agent_plays_as_its_model_does_under_its_wrappers(name, tmp_path):
    model, raw = trained(name)
    model.save(tmp_path / "model")
    single, batched = Agent.load(tmp_path / "model"), model.agent()
    for obs, is_start, action, q_values in reference(model, raw):
        if is_start:
            single.reset()
        played = single.act(obs)
        assert type(played) is int and played == action
        np.testing.assert_allclose(batched.step(batch_of(obs), starts=[is_start])[1][0], q_values, atol=1e-5)


@pytest.mark.parametrize("name", ["float64", "discrete", "inside", "image", "dict", "scalars"])
def test_the_onnx_file_plays_as_its_model_does(name, tmp_path):
    model, raw = trained(name)
    model.agent().export(tmp_path / "agent.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["agent.onnx"]
    session = onnxruntime.InferenceSession(tmp_path / "agent.onnx")
    types = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(uint8)": np.uint8}
    states, outputs = [each for each in session.get_inputs() if "state" in each.name], session.get_outputs()
    assert [each.name for each in outputs] == ["action", "q", *(f"next_{each.name}" for each in states)]
    for size in (1, 5):
        for obs, is_start, action, q_values in reference(model, raw, 15):
            if is_start:
                state = {each.name: np.zeros((size, *each.shape[1:]), types[each.type]) for each in states}
            batch = batch_of(obs, size)
            feed = (
                {f"obs_{key}": part for key, part in batch.items()}
                if isinstance(obs, dict)
                else {"obs": batch}
            )
            actions, values, *frames = session.run(None, feed | state)
            state = dict(zip(state, frames, strict=True))
            assert actions.tolist() == [action] * size
            np.testing.assert_allclose(values[-1], q_values, atol=1e-4)


def test_a_masked_agent_needs_its_mask_and_obeys_it(tmp_path):
    agent = make(Masked(), action_masking=True).agent()
    with pytest.raises(ValueError, match="mask"):
        agent.act([0, 0, 0, 0])
    with pytest.raises(ValueError, match="mask"):
        agent.act([0, 0, 0, 0], [-np.inf, 0, 0, 0])
    assert [agent.act([0, 0, 0, 0], mask) for mask in np.eye(4, dtype=int).tolist()] == [0, 1, 2, 3]
    agent.export(tmp_path / "agent.onnx")
    feed = {"obs": np.zeros((4, 4), np.float32), "mask": np.eye(4, dtype=bool)}
    assert onnxruntime.InferenceSession(tmp_path / "agent.onnx").run(["action"], feed)[0].tolist() == [
        0,
        1,
        2,
        3,
    ]


@pytest.mark.parametrize("algorithm", [DQN, QRDQN])
def test_a_stock_file_takes_images_in_either_layout(algorithm, tmp_path):
    space = image(40, 36, 3)
    model = algorithm("CnnPolicy", Sampled(space), buffer_size=1, seed=0)
    model.save(tmp_path / "stock")
    agent, obs = Agent.load(tmp_path / "stock"), space.sample()
    assert agent.act(obs) == model.predict(obs, deterministic=True)[0]
    assert agent.step(obs[None])[1] == pytest.approx(agent.step(obs.transpose(2, 0, 1)[None])[1], abs=1e-6)


def test_a_stock_file_takes_its_wrappers_from_an_env(tmp_path):
    raw = Reusing(VECTOR)
    env = VecNormalize(stacked(DummyVecEnv([lambda: raw])))
    model = DQN("MlpPolicy", env, buffer_size=50, seed=0).learn(20)
    model.save(tmp_path / "stock")
    env.training = False
    obs = env.reset()
    with pytest.raises(ValueError, match=r"shape \(9,\), not \(3,\).*VecFrameStack"):
        Agent.load(tmp_path / "stock").act(raw.obs)
    expected = model.q_net(model.policy.obs_to_tensor(obs)[0]).detach()
    np.testing.assert_allclose(
        Agent.load(tmp_path / "stock", env).step(raw.obs[None])[1], expected, atol=1e-6
    )


def test_a_released_run_acts_in_a_new_process_with_its_stack_and_statistics():
    run = FIXTURES / "normalized_run_1"
    code = f"""
import gymnasium, sb3_double_dueling
obs = gymnasium.make("CartPole-v1").reset(seed=0)[0]
print(sb3_double_dueling.Agent.load({str(run / "model.zip")!r}).step(obs[None])[1][0].tolist())
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert json.loads(printed) == pytest.approx(
        json.loads((run / "expected.json").read_text())["q_values"], abs=1e-4
    )
    with pytest.raises(ValueError, match="VecNormalize"):
        Agent.load(FIXTURES / "models_1" / "vec_normalize.zip")


def test_an_agent_is_frozen():
    model = make(learning_rate=0.1)
    agent, obs = model.agent(), np.ones((1, 4), np.float32)
    before = agent.step(obs)[1]
    model.learn(40)
    assert (agent.step(obs)[1] == before).all() and (model.q_values(obs) != before).all()


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        ([1, 2], r"shape \(4,\), not \(2,\)"),
        (np.zeros((1, 4)), r"not \(1, 4\)"),
        ({"a": 1}, "an array"),
        (gym.make("CartPole-v1").reset(seed=0), "reset"),
    ],
)
def test_a_wrong_observation_is_named(obs, message):
    with pytest.raises(ValueError, match=message):
        DoubleDuelingDQN("MlpPolicy", "CartPole-v1").agent().act(obs)


def test_a_discrete_observation_out_of_range_is_named():
    with pytest.raises(ValueError, match=r"Discrete\(16\)"):
        make("FrozenLake-v1").agent().act(16)
