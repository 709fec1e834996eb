"""The policies that score 1. Each function takes an env and gives a policy that sees only observations."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import product
from typing import Any

import gymnasium as gym
import numpy as np
from scipy import stats

from .envs import Admission, Battery, Inventory, Maintenance

Policy = Callable[[Any], Any]
#: Probability, next state, reward and whether the episode ends, as in toy text's ``P``.
Outcome = tuple[float, Hashable, float, bool]


def solve(
    states: Iterable[Hashable], actions: Sequence[Any], outcomes: Callable[[Any, Any], Iterable[Outcome]]
) -> dict[Hashable, Any]:
    """Each state's best action with 200 steps to go, undiscounted. Like an agent, it cannot see the clock."""
    index = {state: number for number, state in enumerate(states)}
    rows = [
        (pair, chance, index[after], reward, not ends)
        for pair, (state, action) in enumerate(product(index, actions))
        for chance, after, reward, ends in outcomes(state, action)
    ]
    pairs, chances, successors, rewards, goes_on = map(np.array, zip(*rows, strict=True))
    q = np.zeros((len(index), len(actions)))
    for _ in range(200):
        q = np.bincount(pairs, chances * (rewards + goes_on * q.max(axis=1)[successors])).reshape(q.shape)
    return {state: actions[best] for state, best in zip(index, q.argmax(axis=1), strict=True)}


def _coins(chances: Sequence[float]) -> Iterator[tuple[float, tuple[int, ...]]]:
    """Each way in which independent coins can fall, after its probability."""
    for heads in product((0, 1), repeat=len(chances)):
        yield math.prod(p if head else 1 - p for p, head in zip(chances, heads, strict=True)), heads


def toy_text(env: gym.Env) -> Policy:
    model = env.unwrapped.P
    return solve(model, range(env.action_space.n), lambda state, action: model[state][action]).__getitem__


def q_star(env: gym.Env, gamma: float) -> Policy:
    q_values = env.unwrapped.optimal_q_values(gamma)
    return lambda observation: q_values(observation).argmax()


def blackjack(env: gym.Env) -> Policy:
    """The optimum for an endless deck. Sticking on 21 is right anyway, so naturals change nothing."""
    deck = [min(card, 10) for card in range(1, 14)]

    def draw(total: int, soft: bool, card: int) -> tuple[int, bool]:
        hard = total - 10 * soft + card
        return (hard + 10, True) if (soft or card == 1) and hard <= 11 else (hard, False)

    @cache
    def stick(total: int, dealer: int, soft: bool) -> float:
        if dealer >= 17:
            return 1 if dealer > 21 else np.sign(total - dealer)
        return np.mean([stick(total, *draw(dealer, soft, card)) for card in deck])

    @cache
    def values(total: int, soft: bool, showing: int) -> tuple[float, float]:
        if total > 21:
            return -1, -1
        hit = np.mean([max(values(*draw(total, soft, card), showing)) for card in deck])
        return stick(total, *draw(0, False, showing)), hit

    return lambda hand: int(np.argmax(values(hand[0], bool(hand[2]), hand[1])))


def cart_pole(env: gym.Env) -> Policy:
    """A linear controller, which never drops the pole."""
    return lambda observation: int(observation @ (0.1, 0.5, 10, 2) > 0)


def lunar_lander(env: gym.Env) -> Policy:
    from gymnasium.envs.box2d.lunar_lander import heuristic

    return partial(heuristic, env)


def pendulum(env: gym.Env) -> Policy:
    """Pump towards the energy of standing upright, and balance near the top."""

    def act(observation: np.ndarray) -> int:
        cos, sin, speed = observation
        energy = speed**2 / 2 + 15 * (cos - 1)
        torque = -10 * sin - 2 * speed if cos > 0.9 else -energy * math.copysign(1, speed)
        return int(np.abs(env.TORQUES - torque).argmin())

    return act


def inventory(env: gym.Env) -> Policy:
    """Base stock: order up to the newsvendor's quantile of the demand until the order's first day is over."""
    service = Inventory.MARGIN / (Inventory.MARGIN + Inventory.HOLDING_COST)
    days = np.array([np.roll(Inventory.WEEKDAY_FACTOR, -weekday)[:3] for weekday in range(7)])
    levels = stats.norm.ppf(
        service, days.sum(axis=1), np.sqrt((days**2).sum(axis=1) / Inventory.DEMAND_SHAPE)
    )

    def act(observation: np.ndarray) -> int:
        stock, due, weekday, forecast = observation
        shortfall = forecast * levels[int(weekday)] - stock - due
        return int(np.clip(round(shortfall / Inventory.PALLET), 0, 7))

    return act


def battery(env: gym.Env) -> Policy:
    """The optimum with the price's offset rounded to 5 euros."""
    offsets = np.linspace(-Battery.MAX_OFFSET, Battery.MAX_OFFSET, 25)
    edges = np.array([-np.inf, *(offsets[1:] + offsets[:-1]) / 2, np.inf])
    drift = np.diff(stats.norm.cdf(edges, Battery.PERSISTENCE * offsets[:, None], Battery.SHOCK))

    def outcomes(state: tuple[int, int, int], action: int) -> Iterator[Outcome]:
        charge, hour, level = state
        charge, income = Battery.trade(charge, Battery.CURVE[hour] + offsets[level], action)
        for after, chance in enumerate(drift[level]):
            yield chance, (charge, (hour + 1) % 24, after), income, False

    charges = range(0, Battery.CAPACITY_WH + 1, Battery.STEP_WH)
    best = solve(product(charges, range(24), range(len(offsets))), range(3), outcomes)

    def act(observation: dict[str, Any]) -> int:
        hour = observation["hour"]
        offset = observation["eur_per_wh"][0] * Battery.STEP_WH - Battery.CURVE[hour]
        return best[int(observation["charge_wh"][0]), hour, np.abs(offsets - offset).argmin()]

    return act


def admission(env: gym.Env) -> Policy:
    def outcomes(state: tuple[int, ...], action: int) -> Iterator[Outcome]:
        queues, income = Admission.assign(list(state[:3]), state[3], action)
        for chance, finished in _coins(Admission.FINISH_CHANCE):
            left = np.maximum(np.subtract(queues, finished), 0).tolist()
            for job, arrival in enumerate(Admission.ARRIVAL_CHANCE):
                yield chance * arrival, (*left, job), income, False

    best = solve(np.ndindex(*env.observation_space.nvec), range(4), outcomes)
    return lambda observation: best[tuple(observation)]


def maintenance(env: gym.Env) -> Policy:
    def outcomes(state: tuple[int, ...], orders: tuple[int, ...]) -> Iterator[Outcome]:
        wear, income = Maintenance.work(list(state), list(orders))
        for chance, worn in _coins(np.where(orders, 0, Maintenance.WEAR_CHANCE).tolist()):
            if chance:
                yield (
                    chance,
                    tuple(np.minimum(np.add(wear, worn), Maintenance.BROKEN).tolist()),
                    income,
                    False,
                )

    best = solve(product(range(Maintenance.BROKEN + 1), repeat=3), list(np.ndindex(3, 3, 3)), outcomes)
    return lambda observation: best[tuple((observation / Maintenance.VIBRATION_PER_LEVEL).astype(int))]
