"""Members of a population: each learns as it would alone, whatever its neighbours do."""

import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.logger import Logger

from sb3_double_dueling import DoubleDuelingDQN, DoubleDuelingQRDQN, td
from sb3_double_dueling.backends.accelerator import Unsupported
from sb3_double_dueling.sb3.lockstep import Lockstep, obstacle
from sb3_double_dueling.training import stack
from sb3_double_dueling.training.outputs import NonFiniteError

STEPS = 300
SMALL = {"batch_size": 7, "learning_starts": 70, "target_update_interval": 30, "learning_rate": 1e-3}
SMALL |= {"max_grad_norm": 0.1, "exploration_fraction": 0.5, "policy_kwargs": {"net_arch": [9, 5]}}
#: Neighbours that differ in all that they may.
OTHERS = [
    {"gamma": 0.9, "n_steps": 2, "double": False, "learning_starts": 200, "tau": 0.5},
    {"learning_rate": "lin_1e-2", "max_grad_norm": None, "exploration_repeat": 5, "cut_returns": True},
    {"gamma": 0.999, "target_update_interval": 4, "exploration_final_eps": 0.5, "priority_alpha": 1},
]


class Walk(gym.Env):
    """Five actions move a noisy point. It can break at some step, and draw from a global generator."""

    def __init__(self, kind="box", masked=False, source="own", fault=None):
        self.kind, self.masked, self.source, self.fault, self.steps = kind, masked, source, fault, 0
        box, cell = spaces.Box(-np.inf, np.inf, (3,)), spaces.Discrete(6, start=-1)
        parts = {"box": box, "cell": cell, "grid": spaces.Box(0, 1, (5, 5, 2), bool)}
        self.observation_space = parts.get(kind) or spaces.Dict({"box": box, "cell": cell})
        self.action_space = spaces.Discrete(5, start=2)

    def _draw(self):
        draws = {"own": self.np_random.random, "numpy": np.random.random, "python": random.random}
        draws["space"] = lambda: self.action_space.sample() / 7
        return draws.get(self.source, lambda: th.rand(()).item())()

    def _look(self):
        cell = int(self.x * 3) % 6
        parts = {"box": np.float32([self.x * 50, self._draw(), 1]), "cell": cell - 1}
        grid = (np.arange(50) % 6 == cell).reshape(5, 5, 2)
        self.legal = (np.arange(5) != cell) | (not self.masked)
        return grid if self.kind == "grid" else parts.get(self.kind, parts), {"action_mask": self.legal}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.age = self._draw(), 0
        return self._look()

    def step(self, action):
        assert self.legal[action - 2]
        self.steps, self.age, self.x = self.steps + 1, self.age + 1, self.x + (action - 4) / 7
        reward = self.fault() if self.fault and self.steps == 150 else -abs(self.x) + self._draw()
        obs, info = self._look()
        return obs, reward, abs(self.x) > 1.5, self.age == 12, info


class Shrunk(td.Objective):
    def target(self, q, batch):
        return 0.9 * super().target(q, batch)


def make(seed, env=Walk, cls=DoubleDuelingDQN, **settings):
    model = cls.from_preset(env, "sb3", seed, verbose=0, **SMALL | settings)
    model.set_logger(Logger(None, []))
    return model


def together(*makers, watch=None):
    lockstep, models = Lockstep(), []
    for maker in makers:
        models.append(maker())
        lockstep.add(models[-1], *[watch] if watch and len(models) == 1 else [])
    lockstep.learn(STEPS)
    return lockstep, models


def state(model):
    moments = [part for each in model.policy.optimizer.state.values() for part in each.values()]
    return th.cat([part.flatten().float() for part in [*model.policy.state_dict().values(), *moments]])


CASES = {
    "defaults": {},
    "the recipe's parts": dict(n_envs=3, train_freq=1, n_steps=4, cut_returns=True, exploration_repeat=9)
    | dict(layer_norm=True, normalize_observations=True, normalize_rewards=True, loss="mse"),
    "masks and a Dict": dict(env=partial(Walk, "dict", masked=True), action_masking=True, dueling=False),
    "priorities, and a full buffer": dict(prioritized_replay=True, buffer_size=100, gradient_steps=2),
    "quantiles": dict(env=partial(Walk, "cell"), cls=DoubleDuelingQRDQN)
    | dict(policy_kwargs={"net_arch": [9], "n_quantiles": 5}),
    "a grid": dict(env=partial(Walk, "grid"), policy="CnnPolicy", policy_kwargs={}),
    "an objective and frames": dict(objective=Shrunk(), compile=True, frame_stack=2),
    "NumPy's global generator": dict(env=partial(Walk, source="numpy")),
    "Python's global generator": dict(env=partial(Walk, source="python")),
    "the action space's generator": dict(env=partial(Walk, source="space")),
}


@pytest.mark.parametrize("case", CASES)
def test_a_member_learns_as_a_single_run_and_its_neighbours_change_no_bit(case):
    own = partial(make, 1, **CASES[case])
    others = [partial(make, 2 + i, **CASES[case] | other) for i, other in enumerate(OTHERS)]
    assert obstacle(own(), 10_000) is None
    single = own().learn(STEPS)
    _, (alone,) = together(own)
    lockstep, models = together(*others[:2], own, others[2])
    assert [*map(lockstep.error, models)] == [None] * 4
    assert th.equal(state(models[2]), state(alone))
    for member, expected in [(alone, single), (models[0], others[0]().learn(STEPS))]:
        th.testing.assert_close(state(member), state(expected), atol=2e-4, rtol=1e-4)
        for name in ("num_timesteps", "_n_updates", "_n_calls", "_episode_num", "exploration_rate"):
            assert getattr(member, name) == getattr(expected, name)
        assert member.training_scores == expected.training_scores


def stacked(model, size, device="cpu"):
    """Copies of one model, and a batch for them."""
    lockstep, rng = Lockstep(), np.random.default_rng(0)
    lockstep.add(model)
    obs = np.stack([model.observation_space.sample() for _ in range(96)])
    batch = [obs, rng.integers(5, size=96), rng.random(96, np.float32), obs, rng.random(96, np.float32)]
    rows = stack.Stack([lockstep._runs[model].member.source] * size, th.device(device))
    return rows, [np.stack([part] * size) for part in batch]


def test_a_population_of_one_has_the_gradients_of_a_larger_one():
    """Adam hides the last bit of a gradient for hundreds of steps."""
    model, found = make(0, policy_kwargs={"net_arch": [5], "activation_fn": th.nn.Mish}), []
    for size in (1, 3):
        model.observation_space.seed(0)
        rows, batch = stacked(model, size)
        for scale in range(1, 9):
            rows.update([batch[0] * scale, *batch[1:]], [None] * size)
            found.append(rows._rows["gradient"][-1].clone())
    assert th.equal(th.stack(found[:8]), th.stack(found[8:])) and found[0].any()


def test_the_update_of_discrete_observations_needs_neither_the_cpus_tracer_nor_the_host():
    """The meta device, like a CUDA graph, refuses to give a value or to mix with the CPU's tensors."""
    rows, batch = stacked(make(0, partial(Walk, "cell"), normalize_rewards=True), 2, "meta")
    rates, *batch = (th.as_tensor(part).to("meta") for part in [np.ones(2, np.float32), *batch])
    assert [part.shape for part in rows._step_all(rates, *batch)] == [(2,), (2, 96)]
    assert rows._act(batch[0], None)[0].shape == (2, 96)


def test_adam_inside_the_mapped_update_as_on_a_gpu_gives_the_same(monkeypatch):
    makers = [partial(make, seed, **other) for seed, other in enumerate(OTHERS)]
    _, expected = together(*makers)
    monkeypatch.setattr(stack, "KERNEL_DEVICES", ())
    for model, other in zip(together(*makers)[1], expected, strict=True):
        assert not th.equal(state(model), state(other))
        th.testing.assert_close(state(model), state(other), atol=2e-4, rtol=1e-4)


@pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")
def test_a_population_on_a_gpu_agrees_with_single_runs():
    lockstep, models = Lockstep("cuda"), []
    for seed, other in enumerate(OTHERS):
        models.append(make(seed, device="cpu", **other))
        lockstep.add(models[-1])
    lockstep.learn(STEPS)
    for seed, (model, other) in enumerate(zip(models, OTHERS, strict=True)):
        single = make(seed, device="cpu", **other).learn(STEPS)
        th.testing.assert_close(state(model), state(single), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "fault, kind, words",
    [
        (lambda: 1 / 0, ZeroDivisionError, "division"),
        (lambda: np.nan, NonFiniteError, "non-finite reward at step 150"),
        (lambda: 3e38, NonFiniteError, "gradient was not finite"),
    ],
)
def test_a_member_fails_alone(fault, kind, words):
    healthy = partial(make, 0, loss="mse", batch_size=64)
    lockstep, (broken, model) = together(partial(healthy, env=partial(Walk, fault=fault)), healthy)
    assert isinstance(lockstep.error(broken), kind) and words in str(lockstep.error(broken))
    assert lockstep.error(model) is None
    assert th.equal(state(model), state(together(healthy)[1][0]))


def test_a_member_that_is_stopped_keeps_its_state_and_its_env_rests():
    _, (model, other) = together(partial(make, 0), partial(make, 1), watch=lambda steps, _: steps < 102)
    single = make(0).learn(STEPS, lambda seen, _: seen["self"].num_timesteps < 102)
    assert (model.num_timesteps, model.env.envs[0].unwrapped.steps, other.num_timesteps) == (102, 102, STEPS)
    th.testing.assert_close(state(model), state(single), atol=2e-4, rtol=1e-4)


def test_a_watch_may_try_the_env_before_the_first_reset():
    lockstep, model, seen = Lockstep(), make(0), []
    env = model.env.envs[0].unwrapped
    lockstep.add(model, lambda steps, _: seen.append((steps, hasattr(env, "x"))))
    lockstep.learn(STEPS)
    assert seen == [(0, False), (1, True)]


def test_an_env_that_draws_from_torchs_generator_is_refused():
    with pytest.raises(Unsupported, match="global generator"):
        together(partial(make, 0, partial(Walk, source="torch")))


class Mine(DoubleDuelingDQN):
    pass


@pytest.mark.parametrize(
    "settings, reason",
    [
        ({"cls": Mine}, "Mine has a training loop"),
        ({"noisy": True}, "noisy"),
        ({"compile": False}, "compile=False"),
        ({"train_freq": (1, "episode")}, "episodes"),
        ({"objective": Shrunk()}, "needs compile=True"),
        ({"normalize": {"clip_obs": 5}}, "vector wrapper"),
        ({"policy_kwargs": {"optimizer_class": th.optim.RMSprop}}, "Adam"),
        ({"policy_kwargs": {"activation_fn": th.nn.Dropout}}, "state or noise"),
        ({"normalize_rewards": True, "learning_starts": 10}, "statistics"),
    ],
)
def test_what_cannot_be_stacked_says_why(settings, reason):
    assert reason in obstacle(make(0, **settings), 100_000)


def test_stock_models_and_short_runs_are_not_stacked():
    assert "DQN" in obstacle(DQN("MlpPolicy", "CartPole-v1"), 100_000)
    assert "too short" in obstacle(make(0), 500)
