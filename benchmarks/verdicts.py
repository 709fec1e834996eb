"""How often a study's verdicts are wrong, and how often they arrive: its own design on simulated scores."""

import argparse
from collections.abc import Callable
from functools import cache

import numpy as np

from sb3_double_dueling.experiments.design import VARIANTS, Cell, Design, looks_up_to

#: Gives (arms, seeds) scores.
Draw = Callable[[np.random.Generator, tuple[int, int]], np.ndarray]


def _every_other(shape: tuple[int, int]) -> np.ndarray:
    """1 for every second arm, which in the 2x2 are those with Double."""
    return np.arange(shape[0])[:, None] % 2


def _skewed(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    return (np.exp(0.5) - rng.lognormal(size=shape)) / np.sqrt(np.e * (np.e - 1))


#: Every arm has a mean of 0, and in the first four a standard deviation of 1.
SCORES: dict[str, Draw] = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "skewed": _skewed,
    "two peaks": lambda rng, shape: (rng.choice([-1, 1], shape) + 0.1 * rng.normal(size=shape)) / 1.005,
    "at a ceiling": lambda rng, shape: np.where(rng.random(shape) < 0.8, 0.5, -2.0),
    "lucky seeds": lambda rng, shape: 0.6 * rng.normal(size=shape) + 0.8 * rng.normal(size=shape[1]),
    "spreads 1:10": lambda rng, shape: rng.normal(size=shape) * (1 + 9 * _every_other(shape)) / np.sqrt(50.5),
    "one constant": lambda rng, shape: rng.normal(size=shape) * _every_other(shape) * np.sqrt(2),
    # Equal means with other shapes. No test on a few runs can be right about all of these.
    "skewed, 1:3": lambda rng, shape: _skewed(rng, shape) * (1 + 2 * _every_other(shape)) / np.sqrt(5),
}
PAIR, SEQUENTIAL = ["a", "b"], looks_up_to(40)
#: The arms, and the looks of each call.
DESIGNS = {
    "2 arms": (PAIR, [SEQUENTIAL]),
    "2x2": (list(VARIANTS), [SEQUENTIAL]),
    "3 arms": ([*PAIR, "c"], [SEQUENTIAL]),
    "4 arms": ([*PAIR, "c", "d"], [SEQUENTIAL]),
    "2 arms, `seeds=5`": (PAIR, [[5]]),
    "2 arms, `seeds=` 5, 10, 20 and 40 in turn": (PAIR, [[5], [10], [20], [40]]),
}


@cache
def designs(name: str) -> list[Design]:
    """The design after each call."""
    arms, calls = DESIGNS[name]
    found = [Design([Cell(arm) for arm in arms], is_ablation=arms == list(VARIANTS))]
    for looks in calls:
        found.append(found[-1].with_looks(looks))
    return found[1:]


def study(name: str, scores: np.ndarray, gaps: np.ndarray) -> list:
    """Every question and effect that is reported, if the user stops as soon as all is decided."""
    arms, reported = DESIGNS[name][0], []
    seeds, wanted = dict.fromkeys(arms, 0), set(arms)

    def seen(values: np.ndarray) -> dict[str, np.ndarray]:
        return {arm: row[: seeds[arm]] for arm, row in zip(arms, values, strict=True)}

    for design in designs(name):
        for look in [look for look in design.looks if look > max(seeds.values())]:
            seeds |= dict.fromkeys(wanted, look)
            if not (wanted := design.open_arms(seen(scores), look)):
                break
        samples = {"score": seen(scores), "mean_gap": seen(gaps)}
        reported += [(each, design.answer(each, samples[each.measure])) for each in design.questions]
        if not wanted:
            break
    return reported


def false_claims(name: str, draw: Draw, studies: int) -> float:
    """The share of studies that claim any direction, on the score or the gap, where all means are equal."""
    rng, shape = np.random.default_rng(0), (len(DESIGNS[name][0]), 40)
    reports = (study(name, draw(rng, shape), draw(rng, shape)) for _ in range(studies))
    return float(np.mean([any(effect.sign for _, effect in report) for report in reports]))


def power(name: str, draw: Draw, studies: int) -> float:
    """How often the first question finds that every second arm is better by one standard deviation."""
    rng, shape, found = np.random.default_rng(1), (len(DESIGNS[name][0]), 40), []
    first = designs(name)[0].questions[0]
    truth = 1 if first.name == "Double" else -1
    for _ in range(studies):
        report = study(name, draw(rng, shape) + _every_other(shape), np.empty((shape[0], 0)))
        found.append(any(question == first and effect.sign == truth for question, effect in report))
    return float(np.mean(found))


def no_difference(draw: Draw, studies: int) -> float:
    """How often two arms get "no meaningful difference"."""
    rng = np.random.default_rng(2)
    reports = (study("2 arms", draw(rng, (2, 40)), np.empty((2, 0))) for _ in range(studies))
    return float(np.mean([report[0][1].negligible and not report[0][1].sign for report in reports]))


def _collapsing(share: float) -> Draw:
    return lambda rng, shape: 100.0 * (rng.random(shape) >= share * _every_other(shape))


#: Around a score of 100, so that the default margin is about 5.
MARGINS: dict[str, Draw] = {
    "Equal, with a standard deviation of 5": lambda rng, shape: rng.normal(100, 5, shape),
    "5.2 apart, with the same spread": lambda rng, shape: rng.normal(
        100 + 5.2 * _every_other(shape), 5, shape
    ),
    "One arm always scores 100; the other scores 0 in 10% of runs": _collapsing(0.1),
    "The same, in 20% of runs": _collapsing(0.2),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verdicts", description=__doc__)
    parser.add_argument("--studies", type=int, default=1000, help="for each figure (default: 1000)")
    studies = parser.parse_args().studies
    for title, share in {"False claims, %": false_claims, "One standard deviation found, %": power}.items():
        print(f"| {title} | {' | '.join(SCORES)} |\n{'|---' * (len(SCORES) + 1)}|")
        for name in DESIGNS:
            cells = [f"{100 * share(name, draw, studies):.1f}" for draw in SCORES.values()]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
        print()
    print("| Two arms | No meaningful difference, % |\n|---|---|")
    for name, draw in MARGINS.items():
        print(f"| {name} | {100 * no_difference(draw, studies):.1f} |")


if __name__ == "__main__":
    main()
