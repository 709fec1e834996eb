"""A study's findings in words."""

import math
from dataclasses import dataclass

import pandas as pd

from sb3_double_dueling.common.formats import number, with_interval
from sb3_double_dueling.experiments.design import Question
from sb3_double_dueling.experiments.results import Answer, Results
from sb3_double_dueling.experiments.statistics import MIN_SEEDS_FOR_MARGIN, Effect, mean_interval

_SWITCH = {"score": {1: "helps", -1: "hurts"}, "mean_gap": {1: "raises the gap", -1: "lowers the gap"}}
_WINNER = {"score": "is better", "mean_gap": "has the higher gap"}
_MOST_SHOWN = 10


@dataclass(frozen=True)
class Finding:
    subject: str
    verdict: str
    detail: str
    is_decided: bool = False

    def __str__(self) -> str:
        return f"{self.subject}: {self.verdict}. {self.detail}"


def subject(results: Results, question: Question) -> str:
    swept = next((cell.swept for cell in results.design.cells if cell.setting == question.setting), "")
    return f"{question.name} at {swept}" if swept else question.name


def ranked(results: Results, measure: str = "score") -> tuple[list[Answer], list[Answer]]:
    """The answers to show first and, if there are many, the rest: those between arms that are both behind."""
    answers = [(question, effect) for question, effect in results.answers if question.measure == measure]
    if len(answers) <= _MOST_SHOWN:
        return answers, []
    score, behind = results.scores.set_index("arm")["score"].to_dict(), set()
    for question in (question for question, _ in answers if question.sides):
        first_leads = sum(score[one] - score[other] for one, other in question.pairs) >= 0
        behind.add((question.setting, question.sides[first_leads]))
    shown: list[Answer] = []
    rest: list[Answer] = []
    for question, effect in answers:
        both_behind = sum((question.setting, side) in behind for side in question.sides) == 2
        (rest if both_behind else shown).append((question, effect))
    return shown, rest


def findings(results: Results, measure: str = "score", rest: bool = False) -> list[Finding]:
    """The verdicts on ``score`` or ``mean_gap``: the first part of :func:`ranked`, or the rest."""
    return [
        Finding(subject(results, each), _verdict(each, effect), _detail(each, effect), effect.decided)
        for each, effect in ranked(results, measure)[rest]
    ]


def _verdict(question: Question, effect: Effect) -> str:
    if not effect.sign:
        return "no meaningful difference" if effect.negligible else "indistinguishable"
    if not question.sides:
        return _SWITCH[question.measure][effect.sign]
    return f"{question.sides[effect.sign < 0]} {_WINNER[question.measure]}"


def _detail(question: Question, effect: Effect) -> str:
    measure = question.measure.replace("_", " ")
    estimate, low, high = effect.estimate, effect.low, effect.high
    if question.name == "Interaction":
        text = f"Together they add {number(estimate, '+')} beyond their separate effects"
    elif question.sides:
        whose = f"Its {measure}" if effect.sign else f"The {measure} of {question.sides[estimate < 0]}"
        text = f"{whose} is higher by {number(abs(estimate))}"
        low, high = (-high, -low) if estimate < 0 else (low, high)
    else:
        text = f"It changes the {measure} by {number(estimate, '+')}"
    if effect.seeds < 2:
        return f"{text}, but one seed gives no interval."
    digits = max(4, 1 - math.floor(math.log10(effect.alpha)))  # so that it never rounds to 100%
    level = f"{100 * (1 - effect.alpha):.{digits}g}% interval" if effect.testable else "rough interval"
    seeds = f"{effect.seeds} {'paired ' * effect.paired}seeds"
    text += f" ({level}: {number(low, '+')} to {number(high, '+')}; {seeds})."
    if not effect.testable:
        return f"{text} That is too few for a verdict."
    if question.is_main and max(-effect.low, effect.high) <= effect.margin:
        text += f" That is within the margin of {number(effect.margin)}"
        text += "." if effect.decided else f", but it takes {MIN_SEEDS_FOR_MARGIN} seeds to say so."
    return text


def scores(results: Results) -> pd.DataFrame:
    """The arms as text, best first."""
    rows = []
    for arm, iqm in results.scores[["arm", "iqm"]].to_numpy():
        runs = results.runs[results.runs["arm"] == arm]
        row = {
            "Arm": results.label(results.cells[arm]),
            "Score": with_interval(*mean_interval(runs["score"])),
        }
        row |= {"IQM": number(iqm), "Seeds": str(len(runs))}
        row["Best score"] = number(runs["best_score"].mean())
        for name, column in {"Final gap": "final_gap", "Mean gap": "mean_gap"}.items():
            row[name] = with_interval(*mean_interval(runs[column]), "+")
        rows.append(row | {name: f"{runs[name.lower()].max():,}" for name in ("Steps", "Parameters")})
    return pd.DataFrame(rows)


def overestimation(results: Results) -> list[Finding]:
    """Whether each arm predicts more than it earns. In an ablation, only each setting's first variant."""
    cells = [cell for cell in results.cells.values() if cell.has_gap]
    if results.design.is_ablation:
        cells = [next(cell for cell in cells if cell.setting == setting) for setting in results.settings]
    found = []
    for cell in cells:
        runs = results.runs[results.runs["arm"] == cell.arm]
        mean, final = mean_interval(runs["mean_gap"]), mean_interval(runs["final_gap"])
        if mean[1] > 0 or final[1] > 0:
            when = "" if mean[1] > 0 and final[1] > 0 else " over training" if mean[1] > 0 else " at the end"
            verdict = f"overestimates{when}"
        elif mean[2] < 0 and final[2] < 0:
            verdict = "underestimates, so there was no overestimation to remove"
        else:
            verdict = "can't tell whether it overestimates"
        gaps = f"{with_interval(*mean, '+')} over training and {with_interval(*final, '+')} at the end"
        found.append(Finding(results.label(cell), verdict, f"Its gap is {gaps}, with 95% intervals."))
    return found


def warnings(results: Results) -> list[str]:
    """Reasons why the verdicts may say less than they seem to."""
    runs, found = results.runs, []

    def counts(rows: pd.Series) -> str:
        sizes = runs[rows].groupby("arm", sort=False).size().items()
        return ", ".join(f"{size} of {results.label(results.cells[str(arm)])}" for arm, size in sizes)

    if untrained := counts(runs["updates"] == 0):
        found.append(f"Runs that ended before their first update: {untrained}. Use more steps.")
    gaps = {(cell.setting, cell.variant): runs[runs["arm"] == arm] for arm, cell in results.cells.items()}
    pairs = [[gaps.get((each, name)) for name in ("dqn", "double")] for each in results.settings]
    if not untrained and any(_equal_gaps(*pair) for pair in pairs):
        found.append(
            "Double's runs equal DQN's. The two differ only where the online and the target network prefer "
            "different actions, which they never do if the target is copied before every update."
        )
    asked = runs["arm"].map(lambda arm: results.cells[arm].config.get("n_timesteps", math.inf))
    if (runs["steps"] > 1.05 * asked.clip(lower=runs["steps"].min())).any():
        found.append(
            f"The runs took from {runs['steps'].min():,} to {runs['steps'].max():,} steps. An algorithm "
            "finishes its last rollout, so choose a multiple of its length."
        )
    sizes = runs.groupby("setting")["parameters"]
    if results.design.is_ablation and (ratio := (sizes.max() / sizes.min()).max()) > 1.2:
        found.append(f"The networks' sizes differ {ratio:.1f}-fold, which may be part of Dueling's effect.")
    if unscored := counts(~runs["score"].map(math.isfinite)):
        found.append(f"Runs left out because their score is not a number: {unscored}.")
    if results.failures and (lost := len(results.design.main) - sum(q.is_main for q, _ in results.answers)):
        failed = " and ".join(results.label(c) for c in results.design.cells if c.arm not in results.cells)
        found.append(
            f"Comparisons without a verdict: {lost}. They need a score from {failed or 'every arm'}."
        )
    has_gap = runs["arm"].map(lambda arm: results.cells[arm].has_gap)
    if diverged := counts(has_gap & ~runs["mean_gap"].map(math.isfinite)):
        found.append(
            f"Runs whose Q-values or rewards were not finite: {diverged}. The gap's figures leave those "
            "measurements out, and so may understate overestimation."
        )
    if (plans := results.design.plans) and max(results.design.looks) > plans[0][-1][0]:
        found.append("Seeds were added after the planned tests. The intervals are wider, to allow for that.")
    return found


def _equal_gaps(one: pd.DataFrame | None, other: pd.DataFrame | None) -> bool:
    return one is not None and other is not None and list(one["mean_gap"]) == list(other["mean_gap"])


def summary(results: Results) -> str:
    """The scores and the verdicts as plain text."""
    lines: list[str] = []
    if results.records:
        table = scores(results).iloc[:, :4].rename(columns={"Score": "Score (95% interval)"})
        columns = [[str(name), *column] for name, column in table.items()]
        padded = [[text.ljust(max(map(len, column))) for text in column] for column in columns]
        lines += ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
        gaps = overestimation(results) if results.design.is_ablation else []
        lines += ["", *map(str, findings(results))]
        if rest := ranked(results)[1]:
            lines.append(f"The report also has {len(rest):,} verdicts between arms that are not the best.")
        lines += map(str, [*gaps, *warnings(results)])
    causes: dict[str, list[str]] = {}
    for name, traceback in results.failures.items():
        causes.setdefault(traceback.strip().splitlines()[-1], []).append(name)
    for cause, (first, *others) in causes.items():
        lines.append(f"Run {first}{f' and {len(others)} more' if others else ''} failed: {cause}")
    if results.unfinished:
        lines.append(f"Unfinished runs: {len(results.unfinished)}. Run the study again to complete them.")
    return "\n".join(lines)
