"""A stage that measures again and again, and the batches that its agent gets."""

import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn

from sb3_double_dueling import Agent, measure_prediction_gap
from sb3_double_dueling.backends import cpu
from sb3_double_dueling.evaluation.diagnosis import diagnose_on
from sb3_double_dueling.gap.measure import complete_settings, measure, open_stage
from tests.helpers import Sampled, image, make

FEW = complete_settings(n_streams=3, n_states=15, max_steps=150)


class Gained(nn.ReLU):
    """Its state changes in a place where no snapshot looks."""

    def __init__(self):
        super().__init__()
        self.gains = [1.0]

    def forward(self, inputs):
        return self.gains[0] * super().forward(inputs)


def normalized():
    return make(VecNormalize(make_vec_env("CartPole-v1")))


EDITS = {
    "training": (make, lambda model: model.learn(40)),
    "own statistics": (lambda: make(normalize_observations=True), lambda model: model.learn(40)),
    "VecNormalize": (normalized, lambda model: model.env.obs_rms.mean.fill(1)),
    "memory": (make, lambda model: setattr(model.q_net.q_net[0].weight, "data", th.randn(64, 4))),
    "a layer": (make, lambda model: model.q_net.q_net.__setitem__(1, nn.Tanh())),
    "a hook": (make, lambda model: model.q_net.register_forward_hook(lambda _, __, output: -output)),
    "the network": (make, lambda model: setattr(model.policy, "q_net", make(seed=3).q_net)),
    "a setting": (make, lambda model: setattr(model, "gamma", 0.1)),
    "custom code": (
        lambda: make(policy_kwargs={"activation_fn": Gained}),
        lambda model: model.q_net.q_net[1].gains.insert(0, 3.0),
    ),
}


@pytest.mark.parametrize(("build", "edit"), EDITS.values(), ids=EDITS)
def test_a_used_stage_gives_exactly_what_a_new_one_does(build, edit):
    with open_stage(model := build(), None, FEW) as stage:
        before = measure(stage, FEW).scalars()
        edit(model)
        assert measure(stage, FEW).scalars() == measure_prediction_gap(model, **FEW).scalars() != before


def test_a_stage_captures_once(monkeypatch):
    captures, calls, build, call = [], [], cpu.Session.__init__, cpu.Session.__call__
    model = make()
    monkeypatch.setattr(cpu.Session, "__init__", lambda *arguments: captures.append(1) or build(*arguments))
    monkeypatch.setattr(cpu.Session, "__call__", lambda *arguments: calls.append(1) or call(*arguments))
    with open_stage(model, None, FEW, rehearse=True) as stage:
        diagnose_on(stage, max_steps=100)
        for _ in range(3):
            nn.init.normal_(model.q_net.q_net[0].weight)
            calls.clear()
            assert measure(stage, FEW).steps <= 3 * len(calls)
        with stage.prepared() as (agent, _, _):
            assert not any(layer._forward_hooks for layer in agent.modules())
    assert len(captures) == 1


def test_resting_images_leave_the_batch_and_the_others_keep_their_frames(monkeypatch):
    def build():
        return Sampled(image(16, 16, 1))

    model, sizes, step = make(VecFrameStack(make_vec_env(build), 3), policy="CnnPolicy"), [], Agent.step
    singly = measure_prediction_gap(model, lambda env=build(): env, **FEW)  # noqa: B008
    monkeypatch.setattr(Agent, "step", lambda *arguments: sizes.append(len(arguments[1])) or step(*arguments))
    result = measure_prediction_gap(model, **FEW)
    assert sum(sizes) == result.steps and len(set(sizes)) > 1
    assert result.predictions == pytest.approx(singly.predictions, abs=1e-6)
    assert result.returns.tolist() == singly.returns.tolist()
