"""Targets and losses worked out on paper."""

from math import exp, log

import pytest
import torch as th
from sb3_contrib.common.utils import quantile_huber_loss
from torch import nn

from sb3_double_dueling import td
from sb3_double_dueling.heads import DuelingHead, NoisyLinear
from sb3_double_dueling.training.learner import Learner
from sb3_double_dueling.training.settings import Settings
from sb3_double_dueling.training.update import Structure
from tests.helpers import documented


def table(rows):
    """A net whose Q for the one-hot state i is rows[i]."""
    layer = nn.Linear(len(rows), len(rows[0]), bias=False)
    layer.weight.data = th.tensor(rows).T.contiguous()
    return layer


def metrics(double=True, loss=td.huber_loss, discount=0.5, objective=None, **fields):
    # In state 1 the online net prefers action 0 and the target net action 1.
    online, target = table([[1.0, 2.0, 0.0], [9.0, 3.0, 5.0]]), table([[0.0, 1.0, 3.0], [4.0, 10.0, 6.0]])
    learner, structure = Learner(), Structure(online, target, objective or td.Objective(), loss)
    learner.use(structure, th.optim.SGD(online.parameters(), 0.1), Settings(double=double))
    learner.set_scalars(0.1, None)
    state, next_state = th.eye(2).split(1)
    learner.update(
        td.Batch(state, th.tensor([1]), th.tensor([2.0]), next_state, th.tensor([discount]), **fields)
    )
    return learner.read_metrics(), online.weight[1, 0].item()


def test_double_target():
    found, new_q = metrics()  # 2 + 0.5 * 4 = 4 against Q = 2, where plain DQN has 2 + 0.5 * 10 = 7
    expected = dict(grad_norm=1, loss=1.5, q_mean=2, td_error=2, double_reduction=3, action_disagreement=1)
    assert found == pytest.approx(expected)
    assert new_q == pytest.approx(2.1)


def test_plain_target():
    assert metrics(double=False)[0] == pytest.approx(dict(grad_norm=1, loss=4.5, q_mean=2, td_error=5))


def test_squared_loss_and_weights():
    found, new_q = metrics(loss=td.squared_loss, weights=th.tensor([0.25]))
    assert (found["loss"], new_q) == pytest.approx((0.25 * 4, 2 + 0.1 * 0.25 * 4))


@pytest.mark.parametrize("double", [False, True])
def test_masks_hold_in_both_targets(double):
    only_last = th.tensor([[False, False, True]])
    assert metrics(double, next_masks=only_last)[0]["td_error"] == 3  # 2 + 0.5 * 6 against 2
    assert metrics(double, discount=0.0, next_masks=only_last)[0]["td_error"] == 0


def test_the_manuals_cql():
    # Q is (1, 2, 0) and the action was 1. The Huber loss is 1.5, as above, and pushes Q up with slope 1.
    cql, total = documented("extending.md", "CQL")(alpha=0.5), exp(1) + exp(2) + exp(0)
    found, new_q = metrics(objective=cql)
    assert (found["cql_penalty"], found["loss"]) == pytest.approx(
        (log(total) - 2, 1.5 + 0.5 * (log(total) - 2))
    )
    assert new_q == pytest.approx(2 + 0.1 * (1 - 0.5 * (exp(2) / total - 1)))
    found, _ = metrics(objective=cql, masks=th.tensor([[False, True, True]]))
    assert found["cql_penalty"] == pytest.approx(log(exp(2) + 1) - 2)


@pytest.mark.parametrize(
    ("tau", "fields", "bonus", "soft_value"),
    [
        # The target net gives (0, 1, 3) here and (4, 10, 6) next. The action was 1.
        (1.0, {}, -1, log(exp(4) + exp(10) + exp(6))),
        (
            2.0,
            {"masks": th.tensor([[True, True, False]])},
            1 - 2 * log(1 + exp(0.5)),
            2 * log(exp(2) + exp(5) + exp(3)),
        ),
        (1.0, {"next_masks": th.tensor([[True, False, True]])}, -1, log(exp(4) + exp(6))),
    ],
)
def test_the_manuals_munchausen(tau, fields, bonus, soft_value):
    bonus = max(bonus, -1)
    found, _ = metrics(objective=documented("extending.md", "Munchausen")(alpha=0.9, tau=tau), **fields)
    assert found["td_error"] == pytest.approx(abs(2 + 0.9 * bonus + 0.5 * soft_value - 2))
    assert "double_reduction" not in found  # the online net made no pass over the next state


@pytest.mark.parametrize("method", ["target", "loss"])
def test_an_objective_of_the_wrong_shape_is_refused(method):
    def wrong(self, *arguments):
        return getattr(td.Objective, method)(self, *arguments).mean()

    with pytest.raises(ValueError, match=rf"{method}\(\) must return shape"):
        metrics(objective=type("Wrong", (td.Objective,), {method: wrong})())


@pytest.mark.parametrize("offset", [0, 10_000])
def test_quantile_loss_and_its_gradients_equal_sb3_contribs(offset):
    values = (offset + 3 * th.randn(2, 16, 9, generator=th.Generator().manual_seed(0))).requires_grad_()
    losses = td.quantile_huber_loss(*values).mean(), quantile_huber_loss(*values)
    th.testing.assert_close(*losses)
    th.testing.assert_close(*(th.autograd.grad(loss, values)[0] for loss in losses))


@pytest.mark.parametrize(
    ("atoms", "inputs", "expected"),
    [(1, [10, 1, 2, 6], [8, 9, 13]), (2, [10, 20, 1, 3, 0, 8], [9, 11, 16, 24])],
)
def test_dueling_sum(atoms, inputs, expected):
    head = DuelingHead(nn.Identity(), nn.Identity(), atoms, split=(atoms, len(expected)))
    assert head(th.tensor([inputs], dtype=th.float32)).tolist() == [expected]


def test_trunk_gradient_is_scaled_and_values_are_not():
    hidden = th.tensor([[1.0, 2.0]], requires_grad=True)
    q_values = DuelingHead(table([[3.0], [4.0]]), nn.Identity(), trunk_grad_scale=0.5)(hidden)
    q_values[0, 0].backward()
    assert q_values.tolist() == [[10.5, 11.5]]
    assert hidden.grad.tolist() == [[0.5 * 3.5, 0.5 * 3.5]]


def test_noise_has_the_papers_variance_and_is_off_in_evaluation():
    th.manual_seed(0)
    plain, inputs = nn.Linear(4, 2000), th.zeros(1, 4)
    noisy = NoisyLinear(plain)
    # The bias's noise is sigma * sign(x) * sqrt(|x|), with sigma = 0.5 / sqrt(4) and E|x| = 0.798.
    assert (noisy(inputs) - plain(inputs)).var().item() == pytest.approx(0.25**2 * 0.798, rel=0.1)
    assert th.equal(noisy.eval()(inputs), plain(inputs))
