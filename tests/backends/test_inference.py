"""predict and Agent, once they have been called often enough to be captured."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn

from sb3_double_dueling import Agent, DoubleDuelingQRDQN
from sb3_double_dueling.backends import cpu, inference
from tests.backends.test_fast_paths import FAR_AWAY, Amplified
from tests.backends.test_onnx_runtime import MIXED
from tests.helpers import Sampled, image, make

STATES = np.random.default_rng(0).normal(0, 20, (100, 4)).astype(np.float32)


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """The calls that went through ONNX Runtime."""
    made, call = [], cpu.Session.__call__
    monkeypatch.setattr(inference, "EAGER_CALLS", 2)
    monkeypatch.setattr(cpu.Session, "__call__", lambda *arguments: made.append(1) or call(*arguments))
    return made


def many_actions(**options):
    return make(Sampled(spaces.Box(-99, 99, (4,)), spaces.Discrete(20, start=3)), **options)


def assert_greedy(model, states=STATES):
    actions = [model.predict(obs, deterministic=True)[0] for obs in states]
    assert actions == [3 + model.q_values(obs).argmax() for obs in states]
    assert len({int(action) for action in actions}) > 1


EDITS = {
    "weights": lambda model: nn.init.normal_(model.q_net.q_net[0].weight),
    "memory": lambda model: setattr(model.q_net.q_net[2].weight, "data", th.randn(128, 64)),
    "a layer": lambda model: model.q_net.q_net.__setitem__(1, nn.Tanh()),
    "a hook": lambda model: model.q_net.register_forward_hook(lambda _, __, output: -output),
    "the network": lambda model: setattr(model.policy, "q_net", many_actions(seed=3).q_net),
    "training": lambda model: model.learn(100),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_predict_follows_every_edit(edit, runs):
    assert_greedy(model := many_actions())
    assert len(runs) == len(STATES) - 2
    edit(model)
    assert_greedy(model)


def test_custom_code_and_compile_false_stay_eager(runs, monkeypatch):
    assert_greedy(model := many_actions(policy_kwargs={"activation_fn": Amplified}))
    monkeypatch.setitem(FAR_AWAY, "gain", -1.0)
    assert_greedy(model)
    assert_greedy(many_actions(compile=False))
    assert not runs


def test_types_layouts_and_threads(runs):
    model = many_actions(cls=DoubleDuelingQRDQN, policy_kwargs={"n_quantiles": 3}, layer_norm=True)
    for states in (
        STATES.astype(int),
        STATES.astype(float),
        STATES[:, ::-1].copy()[:, ::-1],
        STATES.tolist(),
    ):
        assert_greedy(model, states)
    with ThreadPoolExecutor(4) as pool:
        actions = list(pool.map(lambda obs: model.predict(obs, deterministic=True)[0], [*STATES] * 10))
    assert actions == (3 + model.q_values(STATES).argmax(1)).tolist() * 10
    assert len(runs) > 1300


def test_masks_and_noise(runs):
    model = many_actions(noisy=True)
    for obs, mask in zip(STATES, np.random.default_rng(0).random((100, 20)) < 0.5, strict=True):
        action, _ = model.predict(obs, deterministic=True, action_masks=mask)
        assert action == 3 + np.where(mask, model.q_values(obs), -np.inf).argmax()
    assert len({int(model.predict(STATES[0])[0]) for _ in range(50)}) > 1
    assert len(runs) == 148


def test_the_order_of_a_dicts_keys_does_not_matter(runs):
    box = spaces.Box(-99, 99, (2,))
    model = make(Sampled(spaces.Dict(a=box, b=box), spaces.Discrete(20, start=3)), policy="MultiInputPolicy")
    assert_greedy(model, [{"a": obs[:2], "b": obs[2:]} for obs in STATES])
    assert_greedy(model, [{"b": obs[2:], "a": obs[:2]} for obs in STATES])
    assert len(runs) == 198


def test_nan_gives_no_illegal_action(runs):
    model, obs, mask = make(), np.full(4, np.nan, np.float32), [False, True]
    agent = model.agent()
    for _ in range(4):
        assert agent.act(obs, mask) == model.predict(obs, deterministic=True, action_masks=mask)[0] == 1
    assert len(runs) == 4


def test_an_agents_own_forward_is_not_frozen():
    class Shifted(Agent):
        def forward(self, *arguments):
            actions, *others = super().forward(*arguments)
            return actions + self.shift, *others

    agent, actions = Shifted(make()), []
    for agent.shift in range(6):
        actions.append(agent.act(STATES[0]))
    assert np.diff(actions).tolist() == [1] * 5


@pytest.mark.parametrize("space", [spaces.Discrete(4), spaces.MultiDiscrete([4, 4])])
def test_a_state_out_of_range_is_still_refused(space):
    model, obs = make(Sampled(space)), space.sample()
    for act in (lambda obs: model.predict(obs, deterministic=True), model.agent().act):
        for _ in range(5):
            act(obs)
        with pytest.raises(ValueError, match="is not in"):
            act(obs + 4)


@pytest.mark.parametrize(
    ("space", "policy", "wrap"),
    [
        (MIXED, "MultiInputPolicy", lambda env: env),
        (image(12, 12, 1), "CnnPolicy", lambda env: VecFrameStack(env, 3)),
        (spaces.Box(-9, 9, (3,)), "MlpPolicy", lambda env: VecNormalize(VecFrameStack(env, 2))),
    ],
)
def test_an_agent_equals_its_eager_self(space, policy, wrap, runs):
    model = make(wrap(make_vec_env(lambda: Sampled(space))), policy=policy).learn(30)
    fast, model.compile = model.agent(), False
    slow, env = model.agent(), make_vec_env(lambda: Sampled(space), 3, seed=0)
    obs, dones = env.reset(), None
    for _ in range(20):
        (actions, q), expected = fast.step(obs, starts=dones), slow.step(obs, starts=dones)
        assert actions.tolist() == expected[0].tolist() and q == pytest.approx(expected[1], abs=1e-5)
        obs, _, dones, _ = env.step(actions)
    assert len(runs) == 18
