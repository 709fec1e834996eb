"""The update is a pure function: torch.func can differentiate it and map it over members."""

from copy import deepcopy

import pytest
import torch as th
from torch.func import grad, stack_module_state, vmap

from sb3_double_dueling import DoubleDuelingQRDQN, td
from sb3_double_dueling.training.adam import Adam, Moments
from sb3_double_dueling.training.update import Inputs, Scalars, Structure, loss, update
from tests.helpers import drawn, make


def parts(model):
    online, target = model.policy.children()
    distance = td.quantile_huber_loss if isinstance(model, DoubleDuelingQRDQN) else td.huber_loss
    weights, target_weights = ({k: v.detach() for k, v in net.named_parameters()} for net in (online, target))
    return Structure(online, target, td.Objective(), distance), weights, target_weights


def batch_of(model, size=8):
    return drawn(model.replay_buffer, size)


def no_moments(weights):
    size = sum(weight.numel() for weight in weights.values())
    return Moments(th.zeros(size), th.zeros(size), th.zeros(len(weights)))


def scalars(rate=0.01, clip=10.0, double=True):
    return Scalars(th.tensor(rate), th.tensor(clip), double)


def test_it_changes_nothing_and_draws_only_from_its_generator():
    model = make(noisy=True).learn(40)
    structure, weights, target_weights = parts(model)
    batch, before, rng = batch_of(model), deepcopy(model.policy.state_dict()), th.get_rng_state()

    def run(seed):
        inputs = Inputs(target_weights, batch, scalars(), th.Generator().manual_seed(seed))
        return update(weights, no_moments(weights), Adam(), structure, inputs)[2]

    assert th.equal(run(0), run(0)) and not th.equal(run(0), run(1))
    assert th.equal(th.get_rng_state(), rng)
    th.testing.assert_close(model.policy.state_dict(), before, rtol=0, atol=0)


def test_its_gradient_equals_finite_differences():
    model = make(policy_kwargs={"net_arch": [3], "activation_fn": th.nn.Tanh}).learn(40)
    structure, weights, target_weights = parts(model)
    inputs = Inputs(target_weights, batch_of(model), scalars(double=False))
    found = grad(loss, has_aux=True)(weights, structure, inputs)[0]
    for name, weight in weights.items():
        nudge = th.zeros_like(weight)
        nudge.view(-1)[0] = 0.01
        up, down = (loss(weights | {name: weight + sign * nudge}, structure, inputs)[0] for sign in (1, -1))
        assert found[name].flatten()[0].item() == pytest.approx((up - down).item() / 0.02, abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"cls": DoubleDuelingQRDQN, "policy_kwargs": {"n_quantiles": 3}}])
def test_each_member_of_a_vmap_takes_the_step_of_a_model_with_its_settings(options):
    members = [(0.01, 10.0, True), (0.1, 0.001, False), (0.001, 1.0, True)]
    models = [
        make(
            seed=seed,
            learning_rate=rate,
            max_grad_norm=clip,
            double=double,
            gamma=1 - rate,
            gradient_steps=0,
            **options,
        ).learn(40)
        for seed, (rate, clip, double) in enumerate(members)
    ]
    for model in models:
        for weight in list(model.policy.children())[1].parameters():
            weight.data += 0.1 * th.randn_like(weight)  # or Double would change nothing
    batches = [batch_of(model) for model in models]
    batches[2].returns[0] = th.nan  # this member alone skips its step
    structure, first, _ = parts(models[0])
    adam = Adam(eps=models[0].policy.optimizer.defaults["eps"])
    weights, targets = (
        stack_module_state(nets)[0] for nets in zip(*(m.policy.children() for m in models), strict=True)
    )

    def member(weights, target_weights, batch, scalars):
        inputs = Inputs(target_weights, td.Batch(*batch), Scalars(*scalars))
        return update(weights, no_moments(first), adam, structure, inputs)[0]

    stacked = [th.stack(field) for field in zip(*(batch[:5] for batch in batches), strict=True)]
    moved = vmap(member)(
        weights, targets, stacked, [th.tensor(column) for column in zip(*members, strict=True)]
    )
    for index, (model, batch) in enumerate(zip(models, batches, strict=True)):
        model.learner.set_scalars(model.learning_rate, model.max_grad_norm)
        model.learner.update(batch)
        th.testing.assert_close(
            {name: value[index] for name, value in moved.items()}, parts(model)[1], atol=2e-5, rtol=0
        )
        assert all(th.equal(moved[name][index], weights[name][index]) for name in moved) == (index == 2)


def test_adam_equals_torchs():
    weight = th.nn.Parameter(th.randn(5, generator=th.Generator().manual_seed(0)))
    optimizer = th.optim.AdamW([weight], 0.1, (0.5, 0.9), 1e-3, weight_decay=0.2)
    weights = {"weight": weight.detach().clone()}
    adam, moments = Adam((0.5, 0.9), 1e-3, 0.2), no_moments(weights)
    for _ in range(20):
        weight.grad = weight.detach().sin()
        weights, moments = adam.step(weights, moments, weight.grad, th.tensor(0.1), th.tensor(True))
        optimizer.step()
    th.testing.assert_close(weights["weight"], weight.detach())
