"""The default buffer against a naive one."""

import pickle
from operator import itemgetter

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from sb3_double_dueling import td
from sb3_double_dueling.common.trees import for_each, leaves
from sb3_double_dueling.replay import TransitionBuffer, upgrade
from sb3_double_dueling.replay.priorities import PrioritizedSampler, SumTree
from tests.helpers import image

ACTIONS = spaces.Discrete(3)
SPACES = {
    "vector": spaces.Box(-1, 1, (3,)),
    "discrete": spaces.Discrete(2),
    "channels first": image(3, 16, 16),
    "channels last": image(16, 17, 4),
    "stacked colour": image(2, 10, 10, 3),
    "float plane": spaces.Box(0, 1, (9, 9)),
    "dict": spaces.Dict(pixels=image(2, 16, 16), number=spaces.Discrete(4)),
}


def stack(items):
    return (
        {key: stack([item[key] for item in items]) for key in items[0]}
        if isinstance(items[0], dict)
        else np.array(items)
    )


def follow(obs, space, rng):
    """A next observation that is often, but not always, a shifted or unchanged ``obs``."""
    if isinstance(obs, dict):
        return {key: follow(part, space[key], rng) for key, part in obs.items()}
    new, kind = space.sample(), rng.integers(4)
    if kind == 0 and np.ndim(obs) > 2:
        new[:-1] = obs[1:]
    elif kind == 1 and np.ndim(obs) > 2:
        new[..., :-1] = obs[..., 1:]
    return obs if kind == 2 else new


def fill(buffers, space, n_envs, n_rows, rng):
    """Play random episodes into the buffers, and yield each row as a list of plain steps."""
    space.seed(int(rng.integers(1000)))
    obs, episodes = [space.sample() for _ in range(n_envs)], list(range(n_envs))
    for _ in range(n_rows):
        ends = rng.choice(["no", "terminated", "truncated"], n_envs, p=[0.7, 0.15, 0.15])
        row = [
            dict(
                obs=obs[i],
                next=follow(obs[i], space, rng),
                action=rng.integers(3),
                reward=rng.normal(),
                end=ends[i],
                episode=episodes[i],
            )
            for i in range(n_envs)
        ]
        for buffer in buffers:
            columns = (stack([step[name] for step in row]) for name in ("obs", "next", "action", "reward"))
            buffer.add(*columns, ends != "no", [{"TimeLimit.truncated": end == "truncated"} for end in ends])
        reset = rng.random() < 0.1 and isinstance(buffers[0], TransitionBuffer)
        if reset:
            buffers[0].end_episodes()
        for i, step in enumerate(row):
            obs[i] = step["next"]
            if reset or ends[i] != "no":
                obs[i], episodes[i] = follow(obs[i], space, rng), episodes[i] + n_envs
        yield row


def assert_holds(buffer, rows):
    """Every slot gives the return that a plain loop over ``rows``, the newest last, gives."""
    rows = rows[-buffer.size() :]
    for age in range(len(rows)):
        for env in range(buffer.n_envs):
            steps = [row[env] for row in rows[age : age + buffer.n_steps]]
            steps = [step for step in steps if step["episode"] == steps[0]["episode"]]
            slot = (buffer.pos - len(rows) + age) % buffer.buffer_size * buffer.n_envs + env
            batch = td.Batch(*(for_each(th.from_numpy, x) for x in buffer.batch(np.array([slot]), None)))
            assert batch.actions.item() == steps[0]["action"]
            assert batch.returns.item() == pytest.approx(
                sum(0.9**i * step["reward"] for i, step in enumerate(steps)), abs=1e-5
            )
            assert batch.discounts.item() == pytest.approx(
                (steps[-1]["end"] != "terminated") * 0.9 ** len(steps)
            )
            found = leaves(batch.observations, batch.next_observations)
            for tensor, array in zip(found, leaves(steps[0]["obs"], steps[-1]["next"]), strict=True):
                assert np.array_equal(tensor[0].numpy(), np.atleast_1d(array))


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
@pytest.mark.parametrize("seed", range(8))
def test_equals_a_naive_buffer(space, seed):
    rng = np.random.default_rng(seed)
    n_envs, n_rows, n_steps = (
        int(rng.integers(1, 4)),
        (1, 2, 3, 5, 8, 13, 21, 50)[seed],
        int(rng.integers(1, 6)),
    )
    buffers, rows = (
        [TransitionBuffer(n_rows * n_envs, space, ACTIONS, "cpu", n_envs, n_steps=n_steps, gamma=0.9)],
        [],
    )
    buffers[0].prioritize(0.5)
    for row in fill(buffers, space, n_envs, 40, rng):
        rows.append(row)
        if rng.random() < 0.15:
            buffers[0] = pickle.loads(pickle.dumps(buffers[0]))
        if rng.random() < 0.1:
            buffers[0] = upgrade(buffers[0], (n_rows + int(rng.integers(3))) * n_envs)
            buffers[0].n_steps, buffers[0].gamma = n_steps, 0.9
        if rng.random() < 0.2:
            assert_holds(buffers[0], rows)
            assert buffers[0].prioritized_batch(16, 1.0)[1].max() < buffers[0].size() * n_envs
    assert_holds(buffers[0], rows)


@pytest.mark.parametrize("name", ["vector", "channels last", "dict"])
def test_a_stock_buffer_converts(name):
    space = SPACES[name]
    stock = (DictReplayBuffer if name == "dict" else ReplayBuffer)(20, space, ACTIONS, "cpu", 2)
    rows = list(fill([stock], space, 2, 25, np.random.default_rng(0)))
    ours = upgrade(stock, 100)
    ours.n_steps, ours.gamma = 3, 0.9
    assert ours.size() == 10
    assert_holds(ours, rows)


def test_an_unannounced_jump_is_a_boundary():
    buffer = TransitionBuffer(10, spaces.Box(0, 99, (1,)), ACTIONS, "cpu", n_steps=5, gamma=1)
    starts = np.array([[0], [1], [50], [51], [52]])
    buffer.extend(starts, starts + 1, np.zeros(5), np.ones(5), np.zeros(5), [[{}]] * 5)
    assert buffer._get_samples(np.arange(5)).rewards[:, 0].tolist() == [2, 1, 3, 2, 1]


@pytest.mark.parametrize("name", ["channels first", "channels last", "dict"])
def test_reads_like_sb3s_arrays(name):
    space = SPACES[name]
    stock = (DictReplayBuffer if name == "dict" else ReplayBuffer)(12, space, ACTIONS, "cpu", 2)
    ours = TransitionBuffer(12, space, ACTIONS, "cpu", 2)
    list(fill([stock, ours], space, 2, 4, np.random.default_rng(0)))
    for column in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        for index in (slice(None), 1, -1, (2, 1), ([0, 3], [1, 0]), (slice(1, 3), 0), (..., 0), (1, ..., 0)):
            found, expected = (
                for_each(itemgetter(index), getattr(buffer, column)) for buffer in (ours, stock)
            )
            np.testing.assert_equal(found, expected)


@pytest.mark.parametrize("axis", [0, 2])
def test_size_grows_by_one_frame_a_step(axis):
    rng, shape = np.random.default_rng(0), (4, 84, 84) if axis == 0 else (84, 84, 4)
    buffer = TransitionBuffer(10**6, image(*shape), ACTIONS, "cpu")
    empty = len(pickle.dumps(buffer))
    frames = rng.integers(0, 255, (104, 84, 84), np.uint8)
    for step in range(100):
        obs, next_obs = (np.stack(frames[start : start + 4], axis)[None] for start in (step, step + 1))
        buffer.add(obs, next_obs, np.array([0]), 0, False, [{}])
    assert empty < 150_000  # the bounds of the space
    assert len(pickle.dumps(buffer)) - empty < 104 * 84 * 84 * 1.02


@pytest.mark.parametrize("size", [1, 7, 1024, 1025, 40_000])
def test_sum_tree_equals_a_cumulative_sum(size):
    rng, tree, weights = np.random.default_rng(size), SumTree(size), np.zeros(size)
    for _ in range(5):
        leaves_set = rng.choice(size, min(size, 50), replace=False)
        weights[leaves_set] = rng.integers(1, 9, len(leaves_set))
        tree.set(leaves_set, weights[leaves_set])
        fractions = np.append(rng.random(200), [0.0, 1 - 1e-9])
        assert np.array_equal(
            tree.find(fractions), weights.cumsum().searchsorted(fractions * weights.sum(), "right")
        )


def test_priorities_set_chances_and_weights():
    np.random.seed(0)
    sampler = PrioritizedSampler(10, alpha=0.5)
    sampler.add(0, 3)
    sampler.flush()
    sampler.update(np.arange(3), [1.0, 4.0, 9.0])
    sampler.add(3, 4)  # gets the highest priority so far
    slots, weights = sampler.sample(9000, beta=0.5, n_filled=4)
    assert np.bincount(slots) == pytest.approx([1000, 2000, 3000, 3000], abs=2)
    assert weights == pytest.approx(np.array([1, 2, 3, 3])[slots] ** -0.5, rel=1e-5)


def test_an_empty_buffer_says_so():
    with pytest.raises(ValueError, match="empty"):
        TransitionBuffer(5, SPACES["vector"], ACTIONS).sample(1)
