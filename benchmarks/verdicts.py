"""How often a study's verdicts are wrong, and how often they arrive: its own design on simulated scores."""

import argparse
from collections.abc import Callable, Collection, Iterable
from functools import cache
from itertools import product

import numpy as np

from sb3_double_dueling.experiments.design import SKEWNESS, VARIANTS, Cell, Design, looks_up_to
from sb3_double_dueling.experiments.statistics import Effect, reach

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
    # Equal means with other shapes. No test on a few runs can be right about all such pairs.
    "skewed, 1:3": lambda rng, shape: _skewed(rng, shape) * (1 + 2 * _every_other(shape)) / np.sqrt(5),
    "skewed, one constant": lambda rng, shape: _skewed(rng, shape) * _every_other(shape) * np.sqrt(2),
}
#: The arms, and the seeds of each call; None for the default.
DESIGNS: dict[str, tuple[list[str], list[int | None]]] = {
    "2 arms": ([*"ab"], [None]),
    "2x2": ([*VARIANTS], [None]),
    "3 arms": ([*"abc"], [None]),
    "4 arms": ([*"abcd"], [None]),
    "2 arms, `seeds=5`": ([*"ab"], [5]),
    "2 arms, `seeds=` 5, 10, 20 and 40 in turn": ([*"ab"], [5, 10, 20, 40]),
}


@cache
def designs(name: str) -> list[Design]:
    """The design after each call."""
    arms, calls = DESIGNS[name]
    found = [Design([Cell(arm) for arm in arms], is_ablation=arms == list(VARIANTS))]
    for seeds in calls:
        found.append(found[-1].with_looks([seeds] if seeds else looks_up_to(found[-1].budget())))
    return found[1:]


def drawn(name: str, draw: Draw, studies: int, seed: int) -> np.ndarray:
    """(studies, arms, seeds) values, for the whole budget."""
    rng, shape = np.random.default_rng(seed), (len(DESIGNS[name][0]), max(designs(name)[-1].looks))
    return np.array([draw(rng, shape) for _ in range(studies)])


def study(name: str, scores: np.ndarray) -> dict[str, np.ndarray]:
    """The scores of the seeds that run, if the user stops as soon as all is decided."""
    rows = dict(zip(DESIGNS[name][0], scores, strict=True))
    design, seen, wanted = designs(name)[-1], {}, set(rows)
    for look in design.looks:
        seen |= {arm: rows[arm][:look] for arm in wanted}
        if not (wanted := design.open_arms(seen, look)):
            break
    return seen


def claims(name: str, scores: np.ndarray, gaps: np.ndarray) -> bool:
    """Whether the report of any call claims a direction, on the score or the gap."""
    seen = study(name, scores)
    values = {"score": seen}
    values["mean_gap"] = {arm: row[: len(seen[arm])] for arm, row in zip(DESIGNS[name][0], gaps, strict=True)}
    return any(
        design.answer(question, values[question.measure]).sign
        for design in designs(name)
        for question in design.questions
    )


def might_claim(name: str, scores: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """To save time: the studies in which an interval narrower than any of ours excludes zero at some look."""
    design, arms, found = designs(name)[-1], DESIGNS[name][0], np.zeros(len(scores), bool)
    for question, (seeds, share) in product(design.questions, design.looks.items()):
        signs = [1, -1, -1, 1] if question.name == "Interaction" else [1, -1] * len(question.pairs)
        values = (scores if question.measure == "score" else gaps)[
            :, [*map(arms.index, question.arms)], :seeds
        ]
        each, size = signs @ values, seeds * len(question.pairs)
        variance = np.minimum(each.var(axis=1, ddof=1), values.var(axis=2, ddof=1).sum(axis=1))
        least = reach(design.alpha(question.is_main, share), 2 * size, SKEWNESS, size)
        found |= np.abs(each.mean(axis=1)) >= least * np.sqrt(variance / seeds)
    return found


def false_claims(name: str, draw: Draw, studies: int) -> float:
    """The share of studies that claim any direction where all means are equal."""
    scores, gaps = drawn(name, draw, studies, 0), drawn(name, draw, studies, 1)
    suspects = np.flatnonzero(might_claim(name, scores, gaps))
    return sum(claims(name, scores[index], gaps[index]) for index in suspects) / studies


def first_effects(name: str, scores: np.ndarray) -> list[Effect]:
    """Each study's last word on its first question."""
    design = designs(name)[-1]
    return [design.answer(design.questions[0], study(name, each)) for each in scores]


def found_at(name: str, draw: Draw, studies: int, size: float = 1) -> np.ndarray:
    """The seeds at which each study finds that every second arm is better by ``size``, or infinity."""
    scores = drawn(name, draw, studies, 2)
    effects = first_effects(name, scores + size * _every_other(scores.shape[1:]))
    truth = 1 if designs(name)[0].is_ablation else -1
    return np.array([effect.seeds if effect.sign == truth else np.inf for effect in effects])


def power(name: str, draw: Draw, studies: int) -> float:
    return float(np.isfinite(found_at(name, draw, studies)).mean())


def no_difference(draw: Draw, studies: int) -> float:
    """How often two arms get "no meaningful difference"."""
    effects = first_effects("2 arms", drawn("2 arms", draw, studies, 3))
    return float(np.mean([effect.negligible and not effect.sign for effect in effects]))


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


def _table(title: str, columns: Collection[str], rows: Iterable[tuple[str, Iterable[float]]]) -> None:
    print(f"| {title} | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for name, shares in rows:
        print(f"| {name} | {' | '.join(f'{100 * share:.1f}' for share in shares)} |", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verdicts", description=__doc__)
    parser.add_argument(
        "--studies", type=int, default=1000, help="a figure; 4 times as many for false claims"
    )
    studies = parser.parse_args().studies
    for title, share, many in [
        ("False claims, %", false_claims, 4 * studies),
        ("One standard deviation found, %", power, studies),
    ]:
        rows = ((name, [share(name, draw, many) for draw in SCORES.values()]) for name in DESIGNS)
        _table(title, SCORES, rows)
    looks = designs("2 arms")[0].looks
    seeds = {size: found_at("2 arms", SCORES["normal"], studies, size) for size in (0.5, 1, 2, 3, 5, 8)}
    by_size = [(f"{size}", [np.mean(at <= look) for look in looks]) for size, at in seeds.items()]
    _table("Standard deviations apart", [f"% found by {look} seeds" for look in looks], by_size)
    margins = [(name, [no_difference(draw, studies)]) for name, draw in MARGINS.items()]
    _table("Two arms", ["No meaningful difference, %"], margins)


if __name__ == "__main__":
    main()
