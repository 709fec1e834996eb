"""The numbers that a diagnosis rests on, read from a model and from its play. Nothing here judges them."""

import math
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch as th
from sb3_contrib import QRDQN
from scipy.special import stdtrit
from stable_baselines3 import DQN
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_double_dueling.agent import Agent
from sb3_double_dueling.common.trees import Tensors, by_key, from_keys, leaves
from sb3_double_dueling.evaluation.curve import Curve, Mean
from sb3_double_dueling.evaluation.episodes import Episode, steps_of
from sb3_double_dueling.evaluation.score import Score
from sb3_double_dueling.gap.playing import Step
from sb3_double_dueling.gap.result import GapResult
from sb3_double_dueling.gap.stage import Stage
from sb3_double_dueling.sb3.patches import call_on_env

#: How many steps of an episode are read. A diagnosis needs no play beside episodes that kept so many.
KEEP = 500
#: How many of the played states go through the network again.
N_STATES = 500


class Feature(NamedTuple):
    """The range of one number of the observation, as the network's first layer gets it."""

    name: str
    low: float
    high: float

    @property
    def size(self) -> float:
        return max(-self.low, self.high)


@dataclass(frozen=True)
class Evidence:
    """
    Q, rewards and returns are in the units that Q is trained in, and scores in the env's.

    :param shares_units: Whether the curve is in the units of the scores, which a reward wrapper would undo
    :param goal: The score at which the env is registered as solved
    :param mean_rate: The mean learning rate since learning started
    :param rewards: Those of greedy and of random play
    :param least_reward: That of greedy play
    :param return_size: The root mean square of their discounted returns, in the play that has the larger
    :param largest_q: The greedy value that is furthest from zero
    :param predicted: The mean greedy value
    :param realized: The mean discounted return that followed
    :param least_gap: What their difference exceeds, with 95% confidence
    :param actions: How often the greedy policy took each action, where it had a choice
    :param n_states: How many different states those were
    :param idle_share: The share of greedy episodes that paid one cost at every step, and did not end
    :param masked_share: The share of the played states in which the env forbids some action
    :param illegal_share: The share of the greedy actions that it forbids
    :param features: The parts of the observation that are not images
    :param dead_share: The share of ReLU units that no state switches on, in the worst layer
    """

    model: DQN | QRDQN
    score: Score
    curve: Curve
    shares_units: bool
    scales_observations: bool
    scales_rewards: bool
    goal: float
    peak_rate: float
    mean_rate: float
    rewards: np.ndarray
    least_reward: float
    return_size: float
    largest_q: float
    predicted: float
    realized: float
    least_gap: float
    actions: Counter[int]
    n_states: int
    idle_share: float
    masked_share: float
    illegal_share: float
    features: list[Feature]
    dead_share: float

    @cached_property
    def greedy(self) -> Mean:
        return self._mean(self.score.episodes)

    @cached_property
    def random(self) -> Mean:
        return self._mean(self.score.random_episodes)

    @property
    def start(self) -> Mean:
        """The level of no skill, in the curve's units."""
        return self.random if self.shares_units and not math.isnan(self.random.value) else self.curve.first

    @property
    def is_endless(self) -> bool:
        """Whether no episode ever ended. Scores are then rewards per step."""
        return not len(self.curve.means) and all(each.is_cut for each in self._episodes)

    @property
    def spread(self) -> float:
        """The standard deviation of one score: of greedy play, random play or training, whichever is most."""
        if self.is_endless:
            return float(self.rewards.std())
        return max(self._training_noise, self.score.returns.std(), self.score.random.returns.std())

    @property
    def _training_noise(self) -> float:
        return self.curve.noise if self.shares_units and math.isfinite(self.curve.noise) else 0.0

    def _mean(self, episodes: list[Episode]) -> Mean:
        """Over the episodes that ended, so it may be NaN."""
        if self.is_endless:
            return Mean(Score(episodes).per_step, self.spread / math.sqrt(steps_of(episodes)))
        returns = np.array([episode.score for episode in episodes if not episode.is_cut])
        if not len(returns):
            return Mean(math.nan, math.inf)
        # A few episodes can agree by chance, so one more is taken to be as noisy as training's.
        squares = self._training_noise**2 + len(returns) * returns.var()
        return Mean(float(returns.mean()), math.sqrt(squares) / len(returns))

    @property
    def _episodes(self) -> list[Episode]:
        return self.score.episodes + self.score.random_episodes

    @property
    def episode_length(self) -> float:
        """The mean of greedy or of random play, whichever is longer."""
        return max(steps_of(each) / len(each) for each in (self.score.episodes, self.score.random_episodes))

    @property
    def discount_horizon(self) -> float:
        return 1 / (1 - self.model.gamma) if self.model.gamma < 1 else math.inf

    @property
    def target_copies(self) -> float:
        """Since learning started. One with ``tau`` below 1 counts in part."""
        model = self.model
        interval = max(model.target_update_interval // model.n_envs, 1) * model.n_envs
        return max(model.num_timesteps - model.learning_starts, 0) // interval * model.tau

    @property
    def reach(self) -> float:
        """How far ahead Q can see. Each copy lets a reward be seen from ``n_steps`` further back."""
        return (self.target_copies + 1) * self.model.n_steps

    @property
    def is_solved(self) -> bool:
        """Whether it reached the env's goal, or earned the largest reward at every step that it was given."""
        lasted = all(episode.is_truncated or episode.is_cut for episode in self.score.episodes)
        return self.greedy.value >= self.goal or (lasted and self.least_reward == self.rewards.max() > 0)

    @property
    def has_adam(self) -> bool:
        """Whether the size of a step is the rate, whatever the gradient's."""
        return isinstance(self.model.policy.optimizer, th.optim.Adam | th.optim.AdamW | th.optim.RMSprop)


@np.errstate(all="ignore")  # a diverged net gives NaN
def gather(stage: Stage, score: Score, played: Score, gap: GapResult | None) -> Evidence:
    """
    :param played: Greedy and random episodes that kept their steps
    :param gap: Takes the place of the one that those episodes give, if it shows more
    """
    model = stage.model
    greedy, random = _steps(played.episodes), _steps(played.random_episodes)
    values, returns = np.array([step.best for step in greedy]), _returns(played.episodes, model.gamma, True)
    ends = np.cumsum([len(episode.steps) for episode in played.episodes])
    gaps = np.array([part.mean() for part in np.split(values - returns, ends[:-1])])
    # Only whole episodes are independent. One alone gives NaN.
    least_gap = gaps.mean() - stdtrit(len(gaps) - 1, 0.95) * np.sqrt(gaps.var() / (len(gaps) - 1))
    predicted, realized = values.mean(), returns.mean()
    if gap is not None and not least_gap > gap.interval[0]:
        predicted, realized, least_gap = gap.predicted, gap.realized, gap.interval[0]
    earned = [
        _returns(episodes, model.gamma, False) for episodes in (played.episodes, played.random_episodes)
    ]
    free = [step for step in greedy if step.mask is None or step.mask.sum() > 1]
    totals = [
        (sum(step.reward for step in episode.steps), episode.steps[-1].standing[1])
        for episode in played.episodes + played.random_episodes
    ]
    with stage.prepared() as (agent, venv, _):
        features, dead_share = _look_inside(deepcopy(agent), greedy + random)
        goal = call_on_env(venv, 0, _reward_threshold)
    wrapper = agent.preprocessing.normalizer()
    return Evidence(
        model=model,
        score=score,
        curve=Curve(model),
        shares_units=all(math.isclose(*pair, rel_tol=1e-3, abs_tol=1e-6) for pair in totals),
        scales_observations=bool(vars(model).get("normalize_observations") or (wrapper and wrapper.norm_obs)),
        scales_rewards=bool(vars(model).get("normalize_rewards") or (wrapper and wrapper.norm_reward)),
        goal=math.inf if goal is None else goal,
        peak_rate=max(_rates(model, 0)),
        mean_rate=float(np.mean(_rates(model, model.learning_starts))),
        least_reward=min(step.reward for step in greedy),
        rewards=np.array([step.reward for step in greedy + random]),
        return_size=max(math.sqrt(np.mean(each**2)) for each in earned),
        largest_q=float(values[np.abs(values).argmax()]),
        predicted=predicted,
        realized=realized,
        least_gap=least_gap,
        actions=Counter(step.action for step in free),
        n_states=len({tuple(part.tobytes() for part in leaves(step.observation)) for step in free}),
        idle_share=float(np.mean([_is_idle(episode) for episode in played.episodes])),
        masked_share=float(np.mean([step.mask is not None and not step.mask.all() for step in random])),
        illegal_share=float(
            np.mean([step.mask is not None and not step.mask[step.action] for step in greedy])
        ),
        features=features,
        dead_share=dead_share,
    )


def _rates(model: DQN | QRDQN, first_step: int) -> list[float]:
    """The learning rate at even intervals, from that step until now."""
    now, share = model._current_progress_remaining, min(first_step / max(model.num_timesteps, 1), 1)
    return [model.lr_schedule(left) for left in np.linspace(1 - share * (1 - now), now, 20).clip(0)]


def _reward_threshold(env: gym.Env) -> float | None:
    """Not a lambda, because it may have to travel to a worker."""
    return getattr(env.unwrapped.spec, "reward_threshold", None)


def _steps(episodes: list[Episode]) -> list[Step]:
    return [step for episode in episodes for step in episode.steps]


def _is_idle(episode: Episode) -> bool:
    rewards = {step.reward for step in episode.steps}
    ran_out = episode.is_truncated or (episode.is_cut and episode.length >= KEEP)
    return ran_out and len(rewards) == 1 and max(rewards) < 0


def _returns(episodes: list[Episode], gamma: float, bootstrap: bool) -> np.ndarray:
    """Each step's discounted return. With ``bootstrap``, Q stands in for what was not played."""
    returns, value = [], 0.0
    for episode in reversed(episodes):
        for step in reversed(episode.steps):
            if step.done and not step.truncated:
                value = step.reward
            elif step.done or step is episode.steps[-1]:
                value = step.best if bootstrap else step.reward
            else:
                value = step.reward + gamma * value
            returns.append(value)
    return np.array(returns[::-1])


def _look_inside(agent: Agent, steps: list[Step]) -> tuple[list[Feature], float]:
    """What the first layer gets in these states, and the largest share of dead units. It leaves hooks."""
    inputs: dict[str, th.Tensor] = {}
    dead: dict[nn.Module, float] = {}

    def note_inputs(_: nn.Module, arguments: tuple[Tensors]) -> None:
        inputs.update(by_key(arguments[0]))

    def note_units(layer: nn.Module, _: object, output: th.Tensor) -> None:
        dead[layer] = float((output.transpose(0, 1).flatten(1).amax(1) <= 0).float().mean())

    agent.network.get_submodule("features_extractor").register_forward_pre_hook(note_inputs)
    for layer in agent.network.modules():
        if isinstance(layer, nn.ReLU):
            layer.register_forward_hook(note_units)
    chosen = np.linspace(0, len(steps) - 1, min(len(steps), N_STATES)).astype(int)
    masks = np.ones(agent.action_space.n, bool) if agent.action_masking else None
    agent.reset()
    for lag in reversed(range(agent.preprocessing.n_stack)):
        rows = [by_key(steps[max(index - lag, 0)].observation) for index in chosen]
        agent.step(from_keys({key: np.stack([row[key] for row in rows]) for key in rows[0]}), masks)
    features = []
    for key, values in inputs.items():
        if not is_image_space(agent.inputs[key]):
            lows, highs = (each.tolist() for each in values.reshape(len(values), -1).aminmax(dim=0))
            name = f"obs[{key!r}]" if key else "obs"
            features += [
                Feature(f"{name}[{i}]", *ends) for i, ends in enumerate(zip(lows, highs, strict=True))
            ]
    return features, max(dead.values(), default=0.0)
