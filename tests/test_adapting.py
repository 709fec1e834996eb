"""Spaces that a DQN cannot take are adapted, and what was trained then acts on the raw env."""

import subprocess
import sys
from itertools import product

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecMonitor

from sb3_double_dueling import Agent, DoubleDuelingDQN, DoubleDuelingQRDQN, evaluate, measure_prediction_gap
from sb3_double_dueling.cli import main
from sb3_double_dueling.envs import adapted
from tests.helpers import Sampled, assert_same_weights

QUICK = {"n_timesteps": 64, "learning_starts": 32, "batch_size": 8, "verbose": 0, "compile": False}
BOX = spaces.Box(0, 1, (2,))


class Dials(gym.Env):
    """Shows a random mask of each dimension, fails on an illegal action, and pays the action's sum."""

    def __init__(self, actions=None, by_info=False):
        self.action_space = actions or spaces.MultiDiscrete([3, 2], start=[-1, 0])
        self.sizes = getattr(self.action_space, "nvec", np.full(self.action_space.shape, 2)).ravel()
        flags = spaces.MultiBinary(int(self.sizes.sum()))
        self.observation_space = spaces.Tuple([spaces.Text(3), spaces.Dict(flags=flags)])
        self.by_info = by_info
        if not by_info:
            self.action_masks = self.flags

    def flags(self):
        return np.concatenate(self.masks).astype(np.int8)

    def draw(self):
        self.masks = [self.np_random.random(size) < 0.5 for size in self.sizes]
        for mask in self.masks:
            mask[self.np_random.integers(len(mask))] = True
        return ("go", {"flags": self.flags()}), {"action_mask": tuple(self.masks)} if self.by_info else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw()

    def step(self, action):
        assert self.action_space.contains(action)
        choices = np.ravel(action - getattr(self.action_space, "start", 0))
        assert all(mask[choice] for mask, choice in zip(self.masks, choices, strict=True))
        obs, info = self.draw()
        return obs, float(np.sum(action)), bool(self.np_random.random() < 0.2), False, info


def build(env, cls=DoubleDuelingDQN, **overrides):
    return cls.from_preset(env, **QUICK | overrides)


def test_actions_and_masks_are_those_of_a_loop_over_the_combinations():
    env = adapted(Dials(spaces.MultiDiscrete([3, 2, 4], start=[-1, 0, 5])))
    assert env.adapter.table.tolist() == list(map(list, product([-1, 0, 1], [0, 1], [5, 6, 7, 8])))
    assert env.adapter.numbers(env.adapter.table).tolist() == list(range(24))
    for seed in range(10):
        env.reset(seed=seed)
        assert env.action_masks().tolist() == list(map(all, product(*env.unwrapped.masks)))


@pytest.mark.parametrize(
    ("space", "parts"),
    [
        (spaces.Tuple([spaces.Discrete(3), BOX]), ["0", "1"]),
        (spaces.Dict(a=spaces.Dict({"b.c": BOX}), a_b_c=BOX, d=spaces.Sequence(BOX)), ["a_b_c", "a_b_c_"]),
        (spaces.Tuple([BOX, spaces.Dict(board=spaces.MultiDiscrete(np.full((2, 2), 3)))]), ["0", "1_board"]),
        (spaces.MultiDiscrete(np.full((2, 3), 3)), []),
    ],
)
def test_a_saved_model_takes_raw_observations_and_the_raw_env(space, parts, tmp_path):
    model = build(Sampled(space)).learn()
    assert list(getattr(model.observation_space, "spaces", [])) == parts
    model.save(tmp_path / "model")
    loaded, agent = DoubleDuelingDQN.load(tmp_path / "model"), Agent.load(tmp_path / "model")
    raw, seen = (env.reset(seed=1)[0] for env in (Sampled(space), adapted(Sampled(space))))
    values = model.q_net(model.policy.obs_to_tensor(seen)[0])[0].detach()
    np.testing.assert_allclose(loaded.q_values(raw), values, atol=1e-6)
    assert loaded.predict(raw, deterministic=True)[0] == agent.act(raw) == values.argmax()
    with pytest.raises(ValueError, match="obs alone"):
        loaded.predict((raw, {}))
    assert DoubleDuelingDQN.load(tmp_path / "model", Sampled(space)).learn().num_timesteps == 64


@pytest.mark.parametrize(
    ("actions", "by_info", "cls"),
    [
        (None, False, DoubleDuelingDQN),
        (None, True, DoubleDuelingQRDQN),
        (spaces.MultiBinary(2), False, DoubleDuelingDQN),  # both kinds of mask have four flags
        (spaces.MultiBinary([2, 2]), True, DoubleDuelingDQN),
    ],
)
def test_a_model_and_its_agent_play_the_raw_env_within_its_masks(actions, by_info, cls):
    class Overriding(cls):  # which trains through predict
        def predict(self, *args, **kwargs):
            return super().predict(*args, **kwargs)

    env = Dials(actions, by_info)
    model = build(env, Overriding, cut_returns=by_info, exploration_repeat=1).learn()
    agent, obs = model.agent(), env.reset(seed=0)[0]
    for _ in range(20):
        action = agent.act(obs, env.flags())
        assert (model.predict(obs, action_masks=env.flags(), deterministic=True)[0] == action).all()
        obs = env.step(action)[0]
    if not by_info:
        assert len(evaluate_policy(model, model.env, 10, return_episode_rewards=True)[0]) == 10


def test_it_learns_the_best_combination():
    model = build(Dials, n_timesteps=1_200, gamma=0.0, batch_size=32).learn()
    flags = np.ones(5, np.int8)
    assert model.agent().act(("go", {"flags": flags}), flags).tolist() == [1, 1]


def test_the_export_takes_the_envs_masks_and_gives_its_actions(tmp_path):
    env, agent = Dials(), build(Dials).learn().agent()
    agent.export(tmp_path / "agent.onnx")
    observations = [env.reset(seed=seed)[0] for seed in range(8)]
    flags = np.stack([obs[1]["flags"] for obs in observations])
    session = onnxruntime.InferenceSession(tmp_path / "agent.onnx")
    actions, _ = session.run(None, {"obs_1_flags": flags, "mask": flags > 0})
    assert actions.tolist() == [agent.act(obs, obs[1]["flags"]).tolist() for obs in observations]


def test_the_score_and_the_gap_take_the_raw_env():
    model = build(Dials, gamma=0.5).learn()
    expected = evaluate(model, episodes=4).returns.tolist()
    for player, env in product([model, model.agent()], [Dials, Dials()]):
        assert evaluate(player, env, 4).returns.tolist() == expected
        assert len(measure_prediction_gap(player, env, n_states=8).predictions)


def test_a_checkpoint_resumes_exactly(tmp_path):
    model = build(Dials).learn(40)
    model.save_checkpoint(tmp_path / "run")
    model.learn(40, reset_num_timesteps=False)
    resumed = DoubleDuelingDQN.load_checkpoint(tmp_path / "run", Dials())
    assert_same_weights(model, resumed.learn(40, reset_num_timesteps=False))


def test_minigrid_from_train_to_a_new_process(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    env_id, run = "minigrid:MiniGrid-Empty-5x5-v0", "runs/MiniGrid-Empty-5x5-v0_1"
    options = ["--steps=64", "--no-gif", "--no-progress", "--set=gamma=0.5", "--env-arg=max_steps=5"]
    assert main(["train", env_id, *options]) == 0
    assert "dropped obs['mission']" in capsys.readouterr().out
    assert main(["gap", run, "--n-states=5"]) == main(["watch", run, "--gif=a.gif", "--max-steps=2"]) == 0
    code = f"""
import gymnasium as gym
from sb3_double_dueling import Agent, load_model
obs = gym.make({env_id!r}).reset(seed=0)[0]
print(Agent.load("{run}/model.zip").act(obs) == load_model("{run}/model.zip").q_values(obs).argmax())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split()[-1] == "True"


def test_a_vec_env_is_adapted_or_refused_with_the_fix():
    assert build(make_vec_env("Blackjack-v1", 2)).learn().n_envs == 2
    with pytest.raises(ValueError, match=r"envs\.adapted"):
        build(VecMonitor(make_vec_env("Blackjack-v1", 2)))


def test_another_action_space_with_as_many_combinations_is_refused():
    with pytest.raises(ValueError, match="Action spaces do not match"):
        build(Sampled(BOX, spaces.MultiDiscrete([2, 3]))).set_env(Sampled(BOX, spaces.MultiDiscrete([3, 2])))


@pytest.mark.parametrize(
    "actions", [spaces.MultiBinary(13), spaces.MultiBinary(10**6), spaces.MultiDiscrete([99] * 99)]
)
def test_too_many_combinations_are_refused(actions):
    with pytest.raises(ValueError, match="at most 4,096"):
        build(Sampled(BOX, actions))


def test_the_constructor_points_to_from_preset():
    for env in ("Blackjack-v1", Sampled(BOX, spaces.MultiBinary(2))):
        with pytest.raises(ValueError, match="from_preset"):
            DoubleDuelingDQN("MlpPolicy", env)
