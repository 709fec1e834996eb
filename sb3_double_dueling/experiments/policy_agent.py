"""An ``Agent`` for a model without Q-values, such as PPO, so that it is scored as every other arm is."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_double_dueling.agent import Agent
from sb3_double_dueling.common.rng import CPU
from sb3_double_dueling.common.trees import Arrays, Tensors, for_each
from sb3_double_dueling.config.names import parameters


class _Choice(nn.Linear):
    """Stands in for a Q-network: 1 for the action that ``predict`` chooses, and 0 for the others."""

    def __init__(self, model: Any) -> None:
        super().__init__(1, model.action_space.n, device="meta")  # which draws no random numbers
        self.to_empty(device=CPU)
        self.predict = lambda obs, **more: model.predict(obs, deterministic=True, **more)  # is not copied
        self.arguments: dict[str, Any] = {}

    def forward(self, obs: Tensors) -> th.Tensor:
        actions, self.arguments["state"] = self.predict(for_each(th.Tensor.numpy, obs), **self.arguments)
        return th.eye(self.out_features)[actions]


class PolicyAgent(Agent):
    """Plays the model's deterministic policy, with its masks and its memory. The Q-values mean nothing."""

    network: _Choice

    def __init__(self, model: Any) -> None:
        view: Any = SimpleNamespace(**vars(model))
        view.policy, view.device, view.compile = SimpleNamespace(q_net=_Choice(model)), CPU, False
        view.gamma, view.replay_buffer_kwargs = 0.0, {}  # no return needs to be played out
        view.action_masking = "action_masks" in parameters(model.predict)
        super().__init__(view)
        # What a stage reads of a model in training.
        self.env, self.num_timesteps = model.env, model.num_timesteps
        self._total_timesteps = model._total_timesteps

    def reset(self) -> None:
        super().reset()
        self.network.arguments["state"] = None

    def step(
        self, observations: Arrays, masks: Any = None, starts: Any = None, rows: list[int] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        arguments = self.network.arguments
        if arguments["state"] is not None and rows is not None:
            arguments["state"] = tuple(part[:, rows] for part in arguments["state"])
        arguments.update({"action_masks": masks} if self.action_masking else {}, episode_start=starts)
        return super().step(observations, masks, starts, rows)
