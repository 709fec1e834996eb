"""Each rule fires on the evidence that it is for, and the evidence is right on envs with known answers."""

import math
import subprocess
import sys
from collections import Counter, deque
from contextlib import closing
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

from benchmarks.diagnosis.__main__ import examine
from benchmarks.diagnosis.cases import Case
from sb3_double_dueling import DoubleDuelingDQN, DoubleDuelingQRDQN, evaluate, measure_prediction_gap
from sb3_double_dueling.evaluation import diagnosis
from sb3_double_dueling.evaluation.curve import Curve
from sb3_double_dueling.evaluation.diagnosis import diagnose, findings_from
from sb3_double_dueling.evaluation.episodes import Episode
from sb3_double_dueling.evaluation.evidence import Evidence, Feature
from sb3_double_dueling.evaluation.score import Score
from tests import helpers
from tests.helpers import assert_same_weights, image, make, weights

RISING = [20, 60, 120, 170, 190, *[200] * 15]
# Steady learning under a rate that falls to 0.
SLOWING = [200 - 180 * (1 - step / 20) ** 2 for step in range(20)]
FAILED = {"greedy": 20, "curve": [19, 21] * 10}


def run(cls=DoubleDuelingDQN, settings=None, curve=RISING, greedy=200, random=20, noise=5, **changes):
    """The evidence of a healthy run of 20,000 steps, with these changes."""
    model = cls("MlpPolicy", "CartPole-v1", **{"target_update_interval": 100, "buffer_size": 20_000})
    vars(model).update({"num_timesteps": 20_000, "_n_updates": 5_000} | (settings or {}))
    model.training_scores = [[1_000 * (index + 1), mean, 10] for index, mean in enumerate(curve)]
    model.ep_info_buffer = deque({"l": 100, "r": curve[-1] + sign * noise} for sign in [1, -1] * 10)
    episodes = [[Episode(mean + sign * noise, 100) for sign in [1, -1] * 5] for mean in (greedy, random)]
    healthy = Evidence(
        model=model,
        score=Score(*episodes),
        curve=Curve(model),
        shares_units=True,
        scales_observations=False,
        scales_rewards=False,
        goal=math.inf,
        peak_rate=1e-3,
        mean_rate=1e-3,
        rewards=np.array([0.0, 1.0]),
        least_reward=0.0,
        return_size=50.0,
        largest_q=60.0,
        predicted=50.0,
        realized=50.0,
        least_gap=-1.0,
        actions=Counter({0: 500, 1: 500}),
        n_states=1_000,
        idle_share=0.0,
        masked_share=0.0,
        illegal_share=0.0,
        features=[Feature("obs[0]", -2, 2), Feature("obs[1]", 0, 1), Feature("obs[2]", 1, 1)],
        dead_share=0.5,
    )
    return replace(healthy, **changes)


def names(findings):
    return [finding.name for finding in findings]


FEW = Score([Episode(21.8, 100)] * 3, [Episode(19, 100)])
OVER = {"predicted": 70.0, "least_gap": 15.0}
CASES = [
    ("masks_unused", {"masked_share": 0.5, "illegal_share": 0.1}, {"action_masking": True}),
    (
        "no_reward",
        {"curve": [0] * 20, "greedy": 0, "random": 0, "noise": 0, "rewards": np.zeros(9), "largest_q": 0.1},
        {"exploration_fraction": 0.3, "exploration_repeat": 40, "n_timesteps": 60_000},
    ),
    ("too_few_updates", {"peak_rate": 1e-6, "mean_rate": 1e-6}, {"learning_rate": 1e-3}),
    (
        "too_few_updates",
        {"settings": {"_n_updates": 0, "learning_starts": 50_000}},
        {"learning_starts": 2_000},
    ),
    ("too_few_updates", {"settings": {"_n_updates": 20}}, {"train_freq": 4, "gradient_steps": 1}),
    ("learning_rate_too_high", {"peak_rate": 0.1}, {"learning_rate": 1e-3}),
    ("learning_rate_too_high", {"peak_rate": 0.01, **FAILED}, {"learning_rate": 1e-3}),
    ("unscaled_observations", {"features": [Feature("x", 0, 5_000)]}, {"normalize_observations": True}),
    ("unscaled_observations", {"features": [Feature("x", 0, 0.001)]}, {"normalize_observations": True}),
    ("unscaled_observations", {"features": [Feature("x", 50, 51)]}, {"normalize_observations": True}),
    ("unscaled_rewards", {"return_size": 1e5}, {"normalize_rewards": True}),
    (
        "unscaled_rewards",
        {"return_size": 1e-3, "rewards": np.array([0, 1e-4])},
        {"normalize_rewards": True},
    ),
    (
        "too_few_target_copies",
        {"settings": {"target_update_interval": 10_000}},
        {"target_update_interval": 50},
    ),
    ("too_few_target_copies", {"settings": {"tau": 0.005}}, {"target_update_interval": 50, "tau": 1.0}),
    ("gamma_too_low", {"settings": {"gamma": 0.5}, "largest_q": 2.0, **FAILED}, {"gamma": 0.99}),
    ("diverged", {"largest_q": 1e6}, {"layer_norm": True}),
    ("diverged", {"largest_q": math.nan, "settings": {"layer_norm": True}}, {"learning_rate": 3e-4}),
    ("overestimation", {"settings": {"double": False}, **OVER}, {"double": True}),
    ("dead_units", {"dead_share": 1.0}, {"learning_rate": 3e-4, "layer_norm": True}),
    ("collapsed", {"curve": RISING[:14] + [60] * 6, "greedy": 60}, {"learning_rate": 3e-4}),
    (
        "collapsed",
        {"curve": RISING[:14] + [60] * 6, "shares_units": False, "settings": {"buffer_size": 500}},
        {"buffer_size": 20_000},
    ),
    ("no_better_than_random", FAILED, {"n_timesteps": 80_000}),
    ("too_few_episodes", {"score": FEW, "curve": [19, 21] * 10}, {"n_timesteps": 80_000}),
    ("stuck", {"idle_share": 1.0}, {"n_timesteps": 80_000}),
    (
        "one_action",
        {"actions": Counter({1: 900}), "greedy": 195},
        {"exploration_fraction": 0.3, "exploration_repeat": 40},
    ),
    ("still_improving", {"curve": [20 + step**2 / 2 for step in range(20)]}, {"n_timesteps": 60_000}),
    ("still_improving", {"curve": SLOWING, "mean_rate": 5e-4}, {"n_timesteps": 60_000}),
]


@pytest.mark.parametrize(
    ("curve", "is_flat"), [([0, 0, 0, 0.1, 0.2] * 4, True), ([0] * 6 + [1] * 6 + [0] * 8, False)]
)
def test_rare_successes_are_no_reward_but_lost_ones_are_not(curve, is_flat):
    evidence = run(curve=curve, greedy=0, random=0, noise=0, largest_q=0.1)
    evidence.model.ep_info_buffer.appendleft({"l": 100, "r": 1})
    assert ("no_reward" in names(findings_from(replace(evidence, curve=Curve(evidence.model))))) == is_flat


def test_masks_that_the_agent_keeps_to_by_itself_are_the_last_cause():
    found = findings_from(run(masked_share=0.5, features=[Feature("x", 0, 5_000)], **FAILED))
    assert names(found) == ["unscaled_observations", "masks_unused", "no_better_than_random"]


@pytest.mark.parametrize(("name", "changes", "overrides"), CASES, ids=[case[0] for case in CASES])
def test_each_fault_comes_first_with_its_cure(name, changes, overrides):
    first = findings_from(run(**changes))[0]
    assert (first.name, first.overrides) == (name, overrides)
    assert all(f"{key}={value}" in first.advice for key, value in overrides.items())
    assert str(first).startswith(name) and max(map(len, str(first).splitlines())) <= 100


@pytest.mark.parametrize("cls", [DQN, QRDQN, DoubleDuelingQRDQN])
def test_overrides_are_arguments_of_the_models_own_class(cls):
    for _, changes, _ in CASES:
        settings = {key: value for key, value in changes.get("settings", {}).items() if key != "layer_norm"}
        settings = {key: value for key, value in settings.items() if key != "double"}
        for finding in findings_from(run(cls, **changes | {"settings": settings})):
            assert finding.advice
            arguments = {key: value for key, value in finding.overrides.items() if key != "n_timesteps"}
            cls("MlpPolicy", None, _init_setup_model=False, **arguments)


def test_a_stock_model_is_told_which_class_has_the_setting():
    [finding] = findings_from(run(QRDQN, **OVER))
    assert "DoubleDuelingQRDQN" in finding.advice and "double=True" in finding.advice


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"peak_rate": 0.01, "dead_share": 0.7},
        {"features": [Feature("x", 0, 30), Feature("y", 0, 0.01)], "masked_share": 0.5},
        {"features": [Feature("x", 0, 5_000)], "scales_observations": True},
        {"return_size": 1e-3},
        {"settings": {"gamma": 0.8}, "largest_q": 5.0},
        {"actions": Counter({1: 900}), "greedy": 195, "n_states": 2},
        {"actions": Counter({1: 900})},
        {"curve": RISING[:14] + [150] * 6, "greedy": 150, "noise": 150},
        {
            "curve": [20 + step**2 / 2 for step in range(20)],
            "shares_units": False,
            "noise": 300,
            "greedy": 900,
        },
        {"curve": [20 + step**2 / 2 for step in range(20)], "goal": 195},
        {"curve": SLOWING},
        {"curve": [20] * 10 + [100] * 4 + [200] * 6},
        OVER,
    ],
)
def test_a_run_that_learnt_gets_no_finding_for_a_doubtful_setting(changes):
    assert findings_from(run(**changes)) == []


def test_q_that_has_not_come_down_to_a_negative_return_is_not_overestimation():
    gap = {"predicted": -10.0, "realized": -100.0, "least_gap": 89.0}
    found = findings_from(run(DQN, {"target_update_interval": 10_000}, **gap, **FAILED))
    assert names(found) == ["too_few_target_copies", "no_better_than_random"]
    assert findings_from(run(DQN, {"target_update_interval": 100}, **gap)) == []
    assert names(findings_from(run(DQN, {"target_update_interval": 20}, **gap))) == ["overestimation"]


def test_a_lead_that_few_episodes_cannot_confirm_is_not_called_no_better():
    score = Score([Episode(value, 100) for value in (9, 20, 36.4)], [Episode(10.7, 100)])
    [finding] = findings_from(run(score=score, curve=[14, 16] * 10))
    assert finding.name == "too_few_episodes"
    assert finding.evidence == "It scores 21.8 in 3 episode(s), and random play 10.7 in 1 episode(s)."
    worse = Score([Episode(-90, 100)], [Episode(20, 100)])
    assert names(findings_from(run(score=worse, curve=[19, 21] * 10))) == ["no_better_than_random"]


def test_a_greedy_policy_that_lags_behind_rising_training_has_not_collapsed():
    found = names(findings_from(run(curve=[20 + step**2 / 2 for step in range(20)], greedy=20)))
    assert found == ["no_better_than_random", "still_improving"]


@pytest.fixture
def evidence(monkeypatch):
    """Gives what ``diagnose`` would judge."""
    monkeypatch.setattr(diagnosis, "findings_from", lambda run: run)
    return diagnose


def constant(model, values):
    """Set Q to these values everywhere, with every hidden unit off."""
    with th.no_grad():
        for parameter in model.q_net.parameters():
            parameter.zero_()
        parameter.copy_(th.tensor(values))
    return model


def test_evidence_of_a_known_policy(evidence):
    model = constant(make(helpers.Counter(length=3), DQN, gamma=0.5), [0.0, 4.0, 0.0])
    run = evidence(model, max_steps=90)
    assert (run.predicted, run.largest_q, run.dead_share) == (4, 4, 1)
    assert run.realized == pytest.approx((1.75 + 1.5 + 1) / 3)
    assert run.least_gap == pytest.approx(4 - run.realized)
    assert run.greedy == run.random == (3, 0) and run.episode_length == 3
    assert set(run.actions) == {1} and run.features[1] == ("obs[1]", 0, 2)


def test_the_mean_rate_is_that_of_the_updates(evidence):
    model = make(learning_rate=lambda left: 0.01 * left, learning_starts=180).learn(200)
    found = evidence(model, max_steps=100)
    assert (found.peak_rate, found.mean_rate) == pytest.approx((0.01, 0.0005))


def test_q_stands_in_for_what_a_time_limit_cut_off(evidence):
    model = constant(make(helpers.Counter(length=3, truncate=True), DQN, gamma=0.5), [0.0, 2.0, 0.0])
    assert evidence(model, max_steps=90).realized == 2


def test_it_counts_the_illegal_actions_of_a_model_without_masks(evidence):
    class Lenient(helpers.Counter):
        def action_masks(self):
            return np.array([True, self.time == 0, True])

    run = evidence(constant(make(Lenient(length=4), DQN), [0.0, 1.0, 0.0]), max_steps=120)
    assert run.masked_share == run.illegal_share == 0.75


def test_it_knows_an_envs_goal_and_a_policy_that_idles(evidence):
    run = evidence(make("MountainCar-v0"), max_steps=500)
    assert (run.goal, run.idle_share, run.shares_units) == (-110, 1, True)
    run = evidence(
        make(gym.wrappers.TransformReward(helpers.Counter(), lambda reward: -reward)), max_steps=50
    )
    assert (run.goal, run.idle_share, run.shares_units) == (math.inf, 0, False)


def test_it_plays_envs_in_other_processes(evidence):
    options = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    with closing(make_vec_env("CartPole-v1", 2, **options)) as env:
        assert evidence(make("CartPole-v1"), env, max_steps=100).goal == 475


def test_a_stock_models_curve_is_its_last_episodes():
    model = make(helpers.Counter(length=10), DQN, learning_starts=10_000).learn(2_000)
    curve = Curve(model)
    assert curve.between(0.5, 1) == (10, 0) and math.isnan(curve.between(0, 0.5).value)


def test_it_keeps_to_its_steps_and_uses_what_it_is_given(evidence, monkeypatch):
    model, steps = make(helpers.Counter()).learn(40), []
    score, gap = evaluate(model, episodes=3), measure_prediction_gap(model, max_steps=200)
    step = helpers.Counter.step
    monkeypatch.setattr(helpers.Counter, "step", lambda env, action: steps.append(0) or step(env, action))
    evidence(model, max_steps=2)
    setting_up = len(steps) - 2
    steps.clear()
    run = evidence(model, max_steps=300, score=score, gap=gap)
    assert 250 < len(steps) - setting_up <= 300
    assert run.score.episodes == score.episodes and run.least_gap >= gap.interval[0]
    assert evidence(model, max_steps=20, gap=replace(gap, interval=(1e3, 2e3))).least_gap == 1e3


def test_it_repeats_and_leaves_training_as_it_was():
    first, second = (make().learn(60) for _ in range(2))
    state, before = np.random.get_state()[1].copy(), weights(first)
    assert diagnose(first, max_steps=200) == diagnose(second, max_steps=200) != []
    assert (np.random.get_state()[1] == state).all()
    assert_same_weights(first, before)
    assert not any(layer._forward_hooks for layer in first.q_net.modules())


def test_stock_dqn_on_mountain_car_from_its_file_in_a_new_process(tmp_path):
    model = DQN("MlpPolicy", "MountainCar-v0", learning_rate=1e-3, seed=0).learn(2_000)
    model.save(tmp_path / "model.zip")
    found = names(diagnose(model, max_steps=800))
    assert found[:3] == ["no_reward", "unscaled_observations", "too_few_target_copies"]
    assert "overestimation" not in found
    code = (
        "import sys; from sb3_double_dueling import load_model;"
        "from sb3_double_dueling.evaluation.diagnosis import diagnose;"
        "print(*(f.name for f in diagnose(load_model(sys.argv[1]), 'MountainCar-v0', max_steps=800)))"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model.zip"], text=True)
    assert output.split() == found


def large():
    return helpers.Sampled(spaces.Box(0, 1e4, (2,)))


def test_it_sees_observations_as_the_network_does():
    def flagged(model):
        return "unscaled_observations" in names(diagnose(model.learn(40), max_steps=200))

    assert flagged(make(large())) and flagged(make(VecFrameStack(make_vec_env(large), 3), QRDQN))
    assert not flagged(make(large(), normalize_observations=True))
    assert not flagged(make(VecNormalize(make_vec_env(large)), DQN))
    assert not flagged(make(helpers.Sampled(spaces.Discrete(500))))
    assert not flagged(make(helpers.Sampled(image(36, 36, 3)), policy="CnnPolicy"))
    both = spaces.Dict(view=image(36, 36, 3), cash=spaces.Box(0, 1e4, (1,)))
    findings = diagnose(make(helpers.Sampled(both), policy="MultiInputPolicy").learn(40), max_steps=200)
    assert any("obs['cash'][0]" in finding.evidence for finding in findings)


@pytest.mark.parametrize("env", [helpers.masked_env, lambda: helpers.Counter(length=math.inf)])
def test_masked_and_endless_envs(env):
    model = make(env(), DoubleDuelingQRDQN, action_masking=env is helpers.masked_env).learn(40)
    found = names(diagnose(model, max_steps=300))
    assert "too_few_updates" in found and "masks_unused" not in found


def test_an_env_that_never_ends_is_scored_by_the_step():
    findings = diagnose(make(helpers.Counter(length=math.inf)), max_steps=300)
    [finding] = [each for each in findings if each.name == "no_better_than_random"]
    assert finding.evidence == "It scores 1 a step in 180 steps, and random play 1 a step in 120 steps."


def test_adapted_spaces_from_a_file(tmp_path):
    def env():
        parts = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1e4, (2,))])
        return helpers.Sampled(parts)

    model = DoubleDuelingDQN.from_preset(env, n_timesteps=200, normalize_observations=False, verbose=0)
    model.learn().save(tmp_path / "model.zip")
    found = diagnose(DoubleDuelingDQN.load(tmp_path / "model.zip"), env, max_steps=200)
    assert "unscaled_observations" in names(found) and found == diagnose(model, max_steps=200)


def test_the_benchmark_follows_the_advice(tmp_path):
    case = Case("masks_unused", "Shelf", {"action_masking": False, "n_timesteps": 400})
    found, (before, after) = examine(case, 0, tmp_path)
    assert found[0] == "masks_unused" and after > before


def test_untrained_and_broken_networks():
    model = make(gym.make("CartPole-v1"))
    findings = diagnose(model, max_steps=200)
    assert names(findings)[0] == "too_few_updates"
    assert {finding.overrides.get("n_timesteps", 10_000) for finding in findings} == {10_000}
    assert "diverged" in names(diagnose(constant(make(cls=DQN), [math.nan] * 2), max_steps=200))


def test_bad_arguments():
    with pytest.raises(ValueError, match="load_model"):
        diagnose(make().agent(), "CartPole-v1")
    with pytest.raises(ValueError, match="load_model"):
        evaluate("model.zip", "CartPole-v1")
    with pytest.raises(ValueError, match="max_steps"):
        diagnose(make(), max_steps=0)
    with pytest.raises(ValueError, match="results of evaluate"):
        diagnose(make(), score=21.8)
