"""Stepping the training env: quickly, and without losing what SB3's wrappers overwrite."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecTransposeImage, unwrap_vec_normalize

from sb3_double_dueling.common.trees import for_each
from sb3_double_dueling.common.wrappers import layers
from sb3_double_dueling.sb3.patches import Hook, call_on_env

StepResult = tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]
_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64})


class NonFiniteError(ValueError):
    """A NaN or an infinity was stopped before it reached the buffer, the statistics or the weights."""


def _is_finite(values: Any) -> bool:
    if isinstance(values, dict):
        return all(map(_is_finite, values.values()))
    if values.dtype.kind != "f":
        return True
    # For a few numbers, Python is several times faster than a NumPy reduction.
    return (
        math.isfinite(sum(values.ravel().tolist())) if values.size <= 64 else bool(np.isfinite(values).all())
    )


def check_finite(values: Any, what: str, env: VecEnv, step: int) -> None:
    """Raise :class:`NonFiniteError` unless these values, one per env, are all finite."""
    if not _is_finite(values):
        parts = values.values() if isinstance(values, dict) else [values]
        index = next(
            (i for i in range(env.num_envs) if not all(np.isfinite(part[i]).all() for part in parts)), 0
        )
        name = call_on_env(env, index, lambda one: str(one.unwrapped)) or type(env.unwrapped).__name__
        raise NonFiniteError(
            f"Env {index} ({name}) gave a non-finite {what} at step {step}. It was not stored and the "
            "weights are intact. Mend the env, then call learn() again."
        )


def with_final_observations(obs: Any, dones: np.ndarray, infos: list[dict[str, Any]]) -> Any:
    """The states that a step led to: ``obs`` shows the next episode's first state where one ended."""
    if True not in dones.tolist():
        return obs
    obs = for_each(np.array, obs)
    for index in np.flatnonzero(dones):
        final = infos[index].get("terminal_observation")
        if isinstance(final, dict):
            for key, part in obs.items():
                part[index] = final[key]
        elif final is not None:
            obs[index] = final
    return obs


class _CountingReset(Hook):
    method = "reset"
    count = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.count += 1
        return type(self.env).reset(self.env, *args, **kwargs)


class Stepper:
    """Steps ``env`` as ``env.step`` does. The hooks that it needs are in place only during a step."""

    def __init__(self, env: VecEnv) -> None:
        self.env = env
        # An adapter for another library's vector env wraps something that is no VecEnv.
        self._base = [layer for layer in layers(env) if isinstance(layer, VecEnv)][-1]
        self._step_number = 0
        #: Under VecNormalize, the last step before it was scaled and clipped: the observations, the
        #: states that the step led to, and the rewards.
        self.raw: tuple[Any, Any, np.ndarray] | None = None
        is_stock = type(self._base).step_wait is DummyVecEnv.step_wait and "step_wait" not in vars(self._base)
        wait: dict[VecEnv, Callable[[], StepResult]] = {self._base: self._step_dummy} if is_stock else {}
        normalizer = self._normalizer = unwrap_vec_normalize(env)
        if normalizer is not None:
            outside = layers(env)[: layers(env).index(normalizer)]
            # SB3 adds this wrapper by itself, outside all others.
            self._transposer = next(
                (layer for layer in outside if isinstance(layer, VecTransposeImage)), None
            )
            below = self._transposer.venv if self._transposer else env
            if normalizer.norm_obs and below.observation_space != normalizer.observation_space:
                raise ValueError(
                    "A wrapper outside VecNormalize changes the observations. Apply VecNormalize last."
                )
            self._step_below_normalizer = wait.get(normalizer.venv, normalizer.venv.step_wait)
            wait[normalizer.venv] = self._tap
        self._hooks = [(vars(layer), hook, vars(layer).get("step_wait")) for layer, hook in wait.items()]
        self._resets = _CountingReset(None)  # type: ignore[arg-type]
        self._note_state()

    def _note_state(self) -> None:
        self._reset_info, self._reset_count = self._base.reset_infos[0], self._resets.count

    @contextmanager
    def counting_resets(self) -> Iterator[None]:
        """Within the block, also notice resets that bypass the VecEnv, as an ``EvalCallback(env)``'s do."""
        inner = self._base.envs[0].unwrapped if isinstance(self._base, DummyVecEnv) else None
        if inner is None or "reset" in vars(inner):
            yield
            return
        _CountingReset.attach(inner)
        self._resets, self._reset_count = vars(inner)["reset"], 0
        try:
            yield
        finally:
            _CountingReset.detach(inner)

    def reset(self) -> tuple[Any, Any]:
        """Reset the env. Return its observations and, under VecNormalize, those before it scaled them."""
        normalizer = self._normalizer
        statistics = deepcopy(normalizer.obs_rms) if normalizer and normalizer.norm_obs else None
        obs = self.env.reset()
        self._note_state()
        if normalizer is None:
            return obs, obs
        raw = normalizer.get_original_obs()
        if statistics is not None and not _is_finite(raw):
            normalizer.obs_rms = statistics
        check_finite(raw, "observation", self.env, self._step_number)
        return obs, self._transposed(raw)

    def _transposed(self, obs: Any) -> Any:
        return self._transposer.transpose_observations(obs) if self._transposer else obs

    def was_reset_by_others(self) -> bool:
        """Whether something, such as an ``EvalCallback`` on the training env, reset it since our step."""
        return self._base.reset_infos[0] is not self._reset_info or self._resets.count != self._reset_count

    def step(self, actions: np.ndarray, step_number: int) -> StepResult:
        self._step_number = step_number
        for attributes, hook, _ in self._hooks:
            attributes["step_wait"] = hook
        try:
            return self.env.step(actions)
        finally:
            self._note_state()
            for attributes, _, own in self._hooks:
                del attributes["step_wait"]
                if own is not None:
                    attributes["step_wait"] = own

    def _tap(self) -> StepResult:
        obs, rewards, dones, infos = result = self._step_below_normalizer()
        self.raw = (
            self._transposed(obs),
            self._transposed(with_final_observations(obs, dones, infos)),
            rewards,
        )
        # One NaN would stay in the running statistics for good.
        for values, what in ((rewards, "reward"), (obs, "observation")):
            check_finite(values, what, self.env, self._step_number)
        return result

    def _step_dummy(self) -> StepResult:
        """``DummyVecEnv.step_wait``, whose deep copies take longer than a small env's step."""
        venv: Any = self._base
        infos = []
        for index, env in enumerate(venv.envs):
            obs, venv.buf_rews[index], terminated, truncated, info = env.step(venv.actions[index])
            venv.buf_infos[index] = info
            venv.buf_dones[index] = terminated or truncated
            info["TimeLimit.truncated"] = truncated and not terminated
            if terminated or truncated:
                info["terminal_observation"] = obs
            infos.append(
                {key: value if type(value) in _IMMUTABLE else deepcopy(value) for key, value in info.items()}
            )
            if terminated or truncated:
                obs, venv.reset_infos[index] = env.reset()
            venv._save_obs(index, obs)
        obs = {key: part.copy() for key, part in venv.buf_obs.items()}
        return obs.get(None, obs), venv.buf_rews.copy(), venv.buf_dones.copy(), infos
