"""A model's answers for observations as SB3's ``predict`` takes them: one or a batch, in any layout."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from sb3_double_dueling import td
from sb3_double_dueling.backends.inference import Inference, nan_as_highest
from sb3_double_dueling.common.trees import Arrays, leaves
from sb3_double_dueling.envs.adapting import Adapter
from sb3_double_dueling.heads import noise_sizes
from sb3_double_dueling.networks import ValueNetwork
from sb3_double_dueling.policies import is_greedy
from sb3_double_dueling.training.exploration import Exploration
from sb3_double_dueling.training.learner import greedy
from sb3_double_dueling.training.masks import as_masks
from sb3_double_dueling.training.outputs import check_discrete_parts

if TYPE_CHECKING:
    from sb3_double_dueling.sb3.base import DoubleDuelingBase


def _as_batch(policy: BasePolicy, obs: Any) -> tuple[Any, bool]:
    """The observations with a batch axis, and whether they came with one."""
    space = policy.observation_space
    batch: Any = None
    # SB3's way takes as long as the net's pass, so it is left to the rarer layouts.
    if (
        getattr(policy.obs_to_tensor, "__func__", None) is BasePolicy.obs_to_tensor
        and space.shape is not None
    ):
        array = np.asarray(obs)
        is_batch = array.shape != space.shape
        if not is_batch or array.shape[1:] == space.shape:
            batch = array if is_batch else array[None]
    if batch is None or batch.dtype.kind not in "biuf":
        batch, is_batch = policy.obs_to_tensor(obs)
    if type(space) is not spaces.Box:
        check_discrete_parts(batch, space)
    return batch, is_batch


def _resting(net: ValueNetwork) -> ValueNetwork:
    return net.eval() if net.training else net


def predict(
    model: "DoubleDuelingBase",
    inference: Inference,
    observation: Arrays,
    deterministic: bool,
    action_masks: Any,
) -> np.ndarray:
    """The actions, in the env's own form."""
    policy, net, space = model.policy, _resting(model._online_net()), model.action_space
    adapter = Adapter.of(space)
    batch, is_batch = _as_batch(policy, seen := adapter.observation(observation))
    n_states, first = len(leaves(batch)[0]), int(space.start)
    masks = as_masks(adapter.masks(action_masks), n_states, int(space.n), required=model.action_masking)

    def choose() -> np.ndarray:
        if masks is None and not is_greedy(policy, net):
            return policy.predict(seen, deterministic=deterministic)[0].reshape(n_states)
        sizes = noise_sizes(net) if model.noisy and not deterministic else ()
        name = "noisy" if sizes else "greedy"
        values = net if masks is None else lambda obs: nan_as_highest(net(obs))
        (columns,) = inference(net, model.compile, name, partial(greedy, values, sizes), batch, masks)
        return columns + first if first else columns

    if deterministic:
        actions = adapter.env_actions(choose())
    else:
        actions = adapter.env_actions(
            Exploration().choose(space, model.exploration_rate, choose, n_states, masks)
        )
    return actions if is_batch else actions.squeeze(axis=0)


def q_values(model: "DoubleDuelingBase", observation: Arrays) -> np.ndarray:
    """Always by torch, so that equal weights give equal digits."""
    tensors, is_batch = model.policy.obs_to_tensor(Adapter.of(model.action_space).observation(observation))
    with th.no_grad():
        values = td.expectation(td.as_values(_resting(model._online_net())(tensors))).numpy(force=True)
    return values if is_batch else values[0]
