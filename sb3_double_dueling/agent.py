"""A trained network with all that it needs to act on what an env gives."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from importlib.util import find_spec
from typing import Any, cast

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from torch import nn

import sb3_double_dueling
from sb3_double_dueling import td
from sb3_double_dueling.backends.inference import Inference, nan_as_highest
from sb3_double_dueling.backends.snapshot import is_known
from sb3_double_dueling.common.files import PathOrFile, atomic_write
from sb3_double_dueling.common.trees import Arrays, Tensors, by_key, for_each, from_keys, leaves
from sb3_double_dueling.envs.adapting import Adapter
from sb3_double_dueling.training.masks import as_masks
from sb3_double_dueling.training.outputs import check_discrete_parts
from sb3_double_dueling.training.preprocessing import Preprocessing

#: For each shape that a raw observation may have: whether to transpose it, and the axis to stack it on.
Layouts = dict[tuple[int, ...], tuple[bool, int]]


class Agent(nn.Module):
    """A frozen greedy policy for deployment, with its observation normalisation and frame stacking inside.

    Get one from :meth:`load` or ``model.agent()``. Gymnasium wrappers are not included: apply them to the env
    as in training.

    :param model: A DQN or QR-DQN, stock or from this package. The agent keeps a copy of its network.
    :param preprocessing: The Vec wrappers to reproduce. By default, those of the model's env or file.
    """

    def __init__(self, model: OffPolicyAlgorithm, preprocessing: Preprocessing | None = None) -> None:
        super().__init__()
        network = network_of(model)
        # A layer may keep its last output, which cannot be copied while it is part of a graph.
        kept = [value for layer in network.modules() for value in vars(layer).values() if th.is_tensor(value)]
        self.network = deepcopy(network, {id(value): value.detach().clone() for value in kept})
        self.device = th.device("cpu") if model.device.type == "mps" else model.device  # it has no float64
        self.action_space = cast(gym.spaces.Discrete, model.action_space)
        self.adapter = Adapter.of(self.action_space)
        #: The spaces of what the network takes, after preprocessing.
        self.inputs: dict[str, Any] = by_key(model.observation_space)
        self.to(self.device).requires_grad_(False).eval()
        self._configure(preprocessing or Preprocessing.of_model(model))
        self.take_settings(model)

    def take_settings(self, model: OffPolicyAlgorithm) -> None:
        """Copy the model's settings that are not part of its network."""
        self.gamma, self._compile = model.gamma, getattr(model, "compile", "auto")
        self.dueling: bool = getattr(model, "dueling", False)
        self.action_masking: bool = getattr(model, "action_masking", False)
        #: Whether Q takes a truncation for the end of the return.
        self.finite_horizon = not model.replay_buffer_kwargs.get("handle_timeout_termination", True)

    @classmethod
    def load(cls, path: PathOrFile, env: VecEnv | None = None) -> "Agent":
        """Load a model saved by this package, SB3's ``DQN`` or sb3-contrib's ``QRDQN``, on the CPU.

        :param path: A saved model or a checkpoint.
        :param env: An env wrapped as in training. It is needed only if the model was trained under Vec
            wrappers that its file does not record, as with stock SB3.
        """
        return cls(sb3_double_dueling.load_model(path, env, "cpu"))

    def for_env(self, env: VecEnv, preprocessing: Preprocessing) -> "Agent":
        """Return an agent that shares this network, and applies only the preprocessing that ``env`` lacks.

        While it is in use, the network's weights may change, but not its structure.
        """
        other = copy(self)
        other._configure(preprocessing.after(env))
        other._inference = Inference(is_private=True)
        other.check_env(env)
        return other

    def _configure(self, steps: Preprocessing) -> None:
        self.preprocessing, self._inference = steps, Inference()
        self._layouts = {key: _layouts(key, space, steps) for key, space in self.inputs.items()}
        self._names = {key: steps.extracted or key for key in self.inputs}
        self._statistics: dict[str, tuple[th.Tensor, th.Tensor, float]] = {}
        if (normalizer := steps.normalizer()) is not None and normalizer.norm_obs:
            if type(normalizer).normalize_obs is not VecNormalize.normalize_obs:
                raise ValueError(
                    f"An Agent cannot reproduce what {type(normalizer).__name__} does. Use predict()."
                )
            shapes = {key: part.mean.shape for key, part in by_key(normalizer.obs_rms).items()}
            if not shapes.items() <= {key: space.shape for key, space in self.inputs.items()}.items():
                raise ValueError(
                    f"The VecNormalize statistics are for observations of shape {from_keys(shapes)}, which "
                    "this model does not take. Pass the statistics that it was trained with."
                )
            for key, part in by_key(normalizer.obs_rms).items():
                deviation = np.sqrt(part.var + normalizer.epsilon)
                mean, scale = th.tensor(np.array([part.mean, deviation]), device=self.device)
                self._statistics[key] = mean, scale, normalizer.clip_obs
        self.reset()

    def forward(
        self, obs: Tensors, mask: th.Tensor | None = None, state: Tensors | None = None
    ) -> tuple[th.Tensor, th.Tensor, Tensors]:
        """Return the actions and Q-values for a batch of observations, and the ``state`` for the next call.

        :param state: The frame stack. Pass None or zeros at the start of an episode.
        """
        n_stack, frames = self.preprocessing.n_stack, {}
        for key, part in by_key(obs).items():
            transposed, axis = self._layouts[key][tuple(part.shape[1:])]
            part = part.permute(0, 3, 1, 2) if transposed else part
            if n_stack > 1:
                axis = axis % (part.dim() - 1) + 1
                stack = th.cat([th.zeros_like(part)] * n_stack, axis) if state is None else by_key(state)[key]
                part = th.cat([*stack.chunk(n_stack, axis)[1:], part], axis)
            frames[key] = part
        normalized = {
            key: ((frames[key] - mean) / deviation).clamp(-clip, clip).float()
            for key, (mean, deviation, clip) in self._statistics.items()
        }
        values = td.as_values(self.network(from_keys(frames | normalized)))
        q_values = td.expectation(values)
        columns = td.greedy_actions(q_values if mask is None else nan_as_highest(q_values), mask)
        return columns + int(self.action_space.start), q_values, from_keys(frames)

    def reset(self) -> None:
        """Clear the frame stack. Call this at the start of each episode."""
        self._state: Arrays | None = None

    def act(self, obs: Any, mask: Any = None) -> int | np.ndarray:
        """Return the best legal action: an int if the env's action space is Discrete, else an array.

        :param obs: One observation, as the env returned it.
        :param mask: True for each legal action. Required if the model was trained with action masking.
        """
        obs = self.adapter.observation(obs)
        batch = {key: np.asarray(part)[None] for key, part in self._parts(obs).items()}
        return self.adapter.env_actions(int(self._step(batch, self.adapter.masks(mask))[0][0]))

    def step(
        self, observations: Arrays, masks: Any = None, starts: Any = None, rows: list[int] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return actions and Q-values for a batch of envs, whose spaces must already be adapted.

        :param starts: True for each env whose episode has just begun, as a VecEnv's ``dones`` are.
        :param rows: If some envs have dropped out, the rows that the others had in the last step.
        """
        if self._state is not None and rows is not None and len(rows) < len(leaves(self._state)[0]):
            self._state = for_each(lambda frames: frames[rows], self._state)
        for frames in leaves(self._state) if self._state is not None and starts is not None else []:
            frames[np.asarray(starts, bool)] = 0
        return self._step(self._parts(observations), masks)

    def _step(self, observations: dict[str, np.ndarray], masks: Any) -> tuple[np.ndarray, np.ndarray]:
        parts = {}
        for key, part in observations.items():
            parts[key] = np.asarray(part, self.inputs[key].dtype)  # as a VecEnv makes it
            self._check_shape(key, parts[key].shape[1:])
            if type(self.inputs[key]) is not gym.spaces.Box:
                check_discrete_parts(part, self.inputs[key])
        masks = as_masks(masks, len(parts[key]), int(self.action_space.n), self.action_masking)
        compile = is_known(self.forward) and self._compile  # a subclass's may read any attribute
        actions, q_values, *frames = self._inference(
            self.network, compile, "step", self._outputs, from_keys(parts), masks, self._state
        )
        if frames:
            self._state = from_keys(dict(zip(parts, frames, strict=True)))
        return actions, q_values

    def _outputs(self, obs: Tensors, mask: th.Tensor | None, state: Tensors | None) -> list[th.Tensor]:
        actions, q_values, frames = self.forward(obs, mask, state)
        return [actions, q_values, *leaves(frames if self.preprocessing.n_stack > 1 else None)]

    def _parts(self, obs: Any) -> dict[str, Any]:
        """The parts that the network takes, of an observation or of its space."""
        parts, names = by_key(obs), self._names
        if not parts.keys() >= set(names.values()):
            wanted = "an array" if "" in names.values() else f"a dict with the keys {list(names.values())}"
            raise ValueError(f"This model's observation_space holds {wanted}, not {repr(obs)[:200]}.")
        return {key: parts[name] for key, name in names.items()}

    def _check_shape(self, key: str, shape: tuple[int, ...] | None) -> None:
        if shape not in self._layouts[key]:
            raise ValueError(
                f"This model's observation_space has {key or 'observations'} of shape "
                f"{next(iter(self._layouts[key]), None)}, not {shape}. Pass the observation of a single env "
                "that is wrapped as in training. A model saved by stock SB3 does not record its "
                "VecFrameStack."
            )

    def check_env(self, env: gym.Env | VecEnv) -> None:
        """Raise a ValueError unless the env's spaces fit."""
        for key, space in self._parts(env.observation_space).items():
            self._check_shape(key, space.shape)
            own = self.inputs[key]
            if isinstance(space, gym.spaces.Box) and isinstance(own, gym.spaces.Box):
                # Neither stacking nor transposing changes which bounds occur. Normalising an image does.
                bounds = [np.unique([box.low, box.high]).tolist() for box in (space, own)]
                fits = bounds[0] == bounds[1] or (key in self._statistics and is_image_space(space))
            else:
                fits = space == own
            if not fits:
                raise ValueError(f"This model's observation_space has {own}, not {space}.")
        if env.action_space != self.action_space:
            raise ValueError(f"This model's action_space is {self.action_space}, not {env.action_space}.")

    def export(self, path: str | os.PathLike[str], observation_space: gym.Space | None = None) -> None:
        """Write one ONNX file, for batches of any size.

        It takes ``obs``, and ``mask`` if the model is masked, and gives ``action`` and ``q``. With a frame
        stack it also takes ``state`` and gives ``next_state``. A Dict's parts are ``obs_<key>`` and so on.

        :param observation_space: The env's space. Needed only if the model does not record its image layout.
        """
        if not all(map(find_spec, ("onnx", "onnxscript"))):
            raise ValueError('Export needs ONNX. Install it with: pip install "sb3-double-dueling[onnx]"')
        obs = {}
        for key, space in (self._parts(observation_space) if observation_space else self.inputs).items():
            shape = space.shape if observation_space else next(iter(self._layouts[key]))
            self._check_shape(key, shape)
            obs[key] = th.as_tensor(np.zeros((2, *shape), space.dtype) + getattr(space, "start", False))
        agent = deepcopy(self).cpu()
        agent.device = th.device("cpu")
        agent._configure(self.preprocessing)
        inputs = {"obs": obs}
        n_flags = int(self.action_space.n)
        if self.adapter.actions is not None:
            n_flags = _with_env_actions(agent, self.adapter)
        if self.action_masking:
            inputs["mask"] = {"": th.ones(2, n_flags, dtype=th.bool)}
        if self.preprocessing.n_stack > 1:
            inputs["state"] = by_key(agent(from_keys(obs))[2])
        names = [f"{name}_{key}" if key else name for name, parts in inputs.items() for key in parts]
        if "state" not in inputs:  # then the state is no output
            agent.register_forward_hook(lambda _module, _inputs, outputs: outputs[:2])
        example = {name: from_keys(parts) for name, parts in inputs.items()}
        batch = {name: for_each(lambda _: {0: th.export.Dim.DYNAMIC}, x) for name, x in example.items()}
        outputs = ["action", "q", *(f"next_{name}" for name in names if name.startswith("state"))]
        options: dict = {"input_names": names, "output_names": outputs, "dynamo": True, "verbose": False}
        with _quiet_exporter():
            program: Any = th.onnx.export(agent, kwargs=example, dynamic_shapes=batch, **options)
        with atomic_write(path) as file:
            file.write(program.model_proto.SerializeToString())


def network_of(model: OffPolicyAlgorithm) -> nn.Module:
    """The online network of a DQN or a QR-DQN."""
    return getattr(model.policy, "q_net", None) or model.policy.get_submodule("quantile_net")


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """It warns of torchvision's absence and of its own deprecated calls, neither of which matters here."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            yield
    finally:
        logger.setLevel(level)


def _with_env_actions(agent: Agent, adapter: Adapter) -> int:
    """Make ``agent`` give the env's own actions and take its per-dimension masks. Return their length."""
    table, columns = th.tensor(adapter.table, dtype=th.int64), th.tensor(adapter.columns)

    def joined(_: nn.Module, args: tuple, inputs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        return args, inputs | ({"mask": inputs["mask"][:, columns].all(2)} if "mask" in inputs else {})

    agent.register_forward_pre_hook(joined, with_kwargs=True)
    agent.register_forward_hook(lambda _module, _inputs, outputs: (table[outputs[0]], *outputs[1:]))
    return int(columns.max()) + 1


def _layouts(key: str, space: gym.Space, steps: Preprocessing) -> Layouts:
    """The recorded layout, and then the others that give ``space``: not every file records one."""
    found: Layouts = {}
    is_image = is_image_space(space)
    recorded = (key in steps.transposed, steps.stack_axes.get(key, 0 if is_image else -1))
    for transposed, axis in [recorded, (is_image, 0), (False, 0), (False, -1)]:
        shape = list(space.shape or ())
        if shape:
            shape[axis], rest = divmod(shape[axis], steps.n_stack)
            if rest:
                continue
        found.setdefault(tuple(shape[1:] + shape[:1] if transposed else shape), (transposed, axis))
    return found
