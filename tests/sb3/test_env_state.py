"""A resumed env keeps what it shares with the script, and the constants that the user gives it now."""

import warnings
from collections import deque
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_double_dueling import DoubleDuelingDQN
from tests.helpers import Counter, make
from tests.test_checkpoints import WORKERS, Checkpoints


class Paying(Counter):
    def __init__(self, terms, read):
        super().__init__()
        self.terms, self.read = terms, read

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(self.read(self.terms)), *rest


def set_item(key):
    return lambda terms, value: terms.__setitem__(key, value)


SHARED = {
    "dict": (lambda: {"pay": 0}, lambda terms: terms["pay"], set_item("pay")),
    "nested": (
        lambda: {"a": {"b": {"c": 0}}},
        lambda terms: terms["a"]["b"]["c"],
        lambda terms, n: terms["a"]["b"].update(c=n),
    ),
    "list": (lambda: [0], lambda terms: terms[-1], list.append),
    "deque": (lambda: deque([0], 3), sum, deque.append),
    "set": (lambda: {0}, max, set.add),
    "array": (lambda: np.zeros(2), np.sum, set_item(1)),
    "object": (
        lambda: SimpleNamespace(pay=0),
        lambda terms: terms.pay,
        lambda terms, n: setattr(terms, "pay", n),
    ),
    "network": (
        lambda: th.nn.Linear(1, 1),
        lambda net: net.bias.item(),
        lambda net, n: net.bias.data.fill_(n),
    ),
    "generator": (lambda: np.random.default_rng(0), lambda rng: rng.random(), lambda rng, n: rng.random()),
}


@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.parametrize(("build", "read", "write"), SHARED.values(), ids=SHARED)
def test_a_shared_object_is_restored_in_place(build, read, write, n_envs):
    def set_up():
        terms = build()
        write(terms, 0)

        def curriculum(local, _):
            if local["self"].num_timesteps % 10 == 0:
                write(terms, local["self"].num_timesteps)
            return True

        return make_vec_env(lambda: Paying(terms, lambda terms: read(terms)), n_envs), ConvertCallback(
            curriculum
        )

    (env, curriculum), checkpoints = set_up(), Checkpoints([24])
    unbroken = make(env).learn(48, [curriculum, checkpoints])
    env, curriculum = set_up()
    resumed = DoubleDuelingDQN.load_checkpoint(checkpoints.files[0], env).resume(curriculum)
    assert len(np.unique(unbroken.replay_buffer.rewards)) > 4
    assert np.array_equal(resumed.replay_buffer.rewards, unbroken.replay_buffer.rewards)


class Priced(Counter):
    def __init__(self, price=1.0):
        super().__init__()
        self.price, self.table = price, np.full(200, price)
        self.terms = {"price": price, "level": 0, "unused": None}

    def step(self, action):
        obs, _, *rest = super().step(action)
        self.terms["level"] += 1
        self.terms.pop("unused", None)
        pay = self.price + self.table[0] + self.terms["price"] + 1000 * self.terms["level"] + len(self.terms)
        return obs, pay, *rest


@pytest.mark.parametrize("options", [{}, WORKERS], ids=["here", "in a worker"])
def test_corrected_constants_are_kept_and_named(options):
    checkpoints = Checkpoints([10])
    make(make_vec_env(Priced, **options)).learn(12, checkpoints).env.close()
    with pytest.warns(UserWarning, match="keeps its own price, table,"):
        model = DoubleDuelingDQN.load_checkpoint(
            checkpoints.files[0], make_vec_env(lambda: Priced(5.0), **options)
        )
    assert model.resume().replay_buffer.rewards[9:12, 0].tolist() == [10_005, 11_017, 12_017]
    assert model.replay_buffer.observations[10, 0].tolist() == [2, 3]
    model.env.close()


class Aliased(gym.Env):
    """Points at a row of its data, which restoring must not write through."""

    observation_space, action_space = gym.spaces.Box(0, 99, (1,)), gym.spaces.Discrete(2)

    def __init__(self):
        self.data, self.goal = np.arange(99, dtype=np.float32)[:, None], None
        self.row = self.data[0]

    def reset(self, *, seed=None, options=None):
        self.row, self.goal = self.data[0], 5
        return self.row, {}

    def step(self, action):
        self.row = self.data[int(self.row[0]) + 1]
        return self.row, self.goal, False, False, {}


def test_state_is_told_from_constants_in_an_env_that_was_reset_before():
    (used := Aliased()).reset()
    make(used).learn(12, checkpoints := Checkpoints([6]))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = DoubleDuelingDQN.load_checkpoint(checkpoints.files[0], env := Aliased()).resume()
    assert env.data.ravel().tolist() == list(range(99))
    assert model.replay_buffer.next_observations[:12].ravel().tolist() == list(range(1, 13))
    assert (model.replay_buffer.rewards[:12] == 5).all()


class Piece:
    def __init__(self, place=0):
        self.place = place


class Board(Counter):
    """Reaches the same objects by several routes."""

    def __init__(self):
        super().__init__()
        self.levels, self.player = [Piece(1), Piece(2)], Piece()
        self.pieces, self.level, self.by_name = [self.player], self.levels[0], None

    def step(self, action):
        obs, _, *rest = super().step(action)
        self.player.place += 1
        self.pieces.append(Piece())
        self.by_name = self.by_name or {"player": self.player}
        self.level = self.levels[1 - self.levels.index(self.level)]
        return obs, self.pieces[0].place + self.by_name["player"].place + 100 * self.level.place, *rest


def test_objects_that_were_one_stay_one_through_two_checkpoints():
    make(Board()).learn(8, first := Checkpoints([3]))
    DoubleDuelingDQN.load_checkpoint(first.files[0], Board()).resume(second := Checkpoints([5]))
    model = DoubleDuelingDQN.load_checkpoint(second.files[0], Board()).resume()
    assert model.replay_buffer.rewards[:8, 0].tolist() == [202, 104, 206, 108, 210, 112, 214, 116]


def test_an_env_that_holds_the_model_gets_the_resumed_one():
    model = make(env := Counter())
    env.model, env.rival = model, model.policy
    model.learn(12, checkpoints := Checkpoints([5]))
    resumed = DoubleDuelingDQN.load_checkpoint(checkpoints.files[0], env := Counter())
    assert env.model is resumed and env.rival is resumed.policy
    assert resumed.resume().replay_buffer.observations[5, 0].tolist() == [1, 5]
