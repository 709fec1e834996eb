"""A study's findings in words."""

import math
from dataclasses import dataclass

from sb3_double_dueling.common.formats import number, with_interval
from sb3_double_dueling.experiments.folder import LABELS
from sb3_double_dueling.experiments.results import Results
from sb3_double_dueling.experiments.statistics import MAX_SEEDS_NEEDED, Effect, mean_interval

_WORDS = {
    "score": {1: "helps", -1: "hurts", 0: "indistinguishable"},
    "mean_gap": {1: "raises the gap", -1: "lowers the gap", 0: "indistinguishable"},
}


@dataclass(frozen=True)
class Finding:
    subject: str
    verdict: str
    detail: str

    def __str__(self) -> str:
        return f"{self.subject}: {self.verdict}. {self.detail}"


def setting_label(results: Results, setting: str) -> str:
    sweep = results.definition["sweep"]
    return f"{sweep.removeprefix('env_kwargs.')} = {setting}" if sweep else ""


def findings(results: Results, setting: str, measure: str = "score") -> list[Finding]:
    """The verdict on each effect on ``score`` or ``mean_gap``."""
    effects = results.effects[setting, measure].items()
    return [Finding(name, _WORDS[measure][each.sign], _detail(name, each, measure)) for name, each in effects]


def _detail(name: str, effect: Effect, measure: str) -> str:
    if name == "Interaction":
        change = f"Together they add {number(effect.estimate, '+')} beyond their separate effects"
    else:
        change = f"It changes the {measure.replace('_', ' ')} by {number(effect.estimate, '+')}"
    if effect.seeds < 2:
        return f"{change}, but one seed gives no interval. Run 5 or more."
    level = f"{100 * (1 - effect.alpha):.4g}% interval" if effect.testable else "rough interval"
    text = f"{change} ({level}: {number(effect.low, '+')} to {number(effect.high, '+')})."
    if effect.sign:
        return text
    if not effect.testable:
        text += f" With {effect.seeds} seeds, luck could explain any outcome."
    if number(effect.low) == number(effect.high) == "0":
        return f"{text} The runs do not differ, so more seeds are unlikely to change that."
    needed = effect.seeds_needed()
    seeds = f"About {needed}" if needed else f"Over {MAX_SEEDS_NEEDED:,}"
    return f"{text} {seeds} seeds would settle an effect of this size."


def overestimation(results: Results, setting: str) -> Finding:
    """Whether the first variant, which is plain DQN if that was run, predicts more than it earns."""
    variant = next(iter(results.samples(setting, "mean_gap")))
    mean, final = (mean_interval(results.samples(setting, key)[variant]) for key in ("mean_gap", "final_gap"))
    if mean[1] > 0 or final[1] > 0:
        when = "" if mean[1] > 0 and final[1] > 0 else " over training" if mean[1] > 0 else " at the end"
        verdict = f"overestimates{when}"
    elif mean[2] < 0 and final[2] < 0:
        verdict = "underestimates, so there was no overestimation to remove"
    else:
        verdict = "can't tell whether it overestimates"
    gaps = f"{with_interval(*mean, '+')} over training and {with_interval(*final, '+')} at the end"
    return Finding(LABELS[variant], verdict, f"Its gap is {gaps}, with 95% intervals.")


def warnings(results: Results, setting: str) -> list[str]:
    """Reasons why the verdicts at a setting may say less than they seem to."""
    runs = results.runs[results.runs["setting"] == setting]
    gaps = results.samples(setting, "mean_gap")
    found = []
    if (runs["updates"] == 0).any():
        found.append("Runs ended before their first update. Use more steps, or a lower learning_starts.")
    elif {"dqn", "double"} <= gaps.keys() and gaps["dqn"].tolist() == gaps["double"].tolist():
        found.append(
            "Double's runs equal DQN's. The two differ only where the online and the target network prefer "
            "different actions, which they never do if the target is copied before every update."
        )
    if unscored := runs["score"].isna().sum():
        found.append(f"Runs left out because their score is not a number: {unscored}.")
    diverged = runs.loc[~runs["mean_gap"].map(math.isfinite), "variant"]
    if len(diverged):
        counts = ", ".join(f"{n} of {LABELS[str(name)]}" for name, n in diverged.value_counts().items())
        found.append(
            f"Runs whose Q-values or rewards were not finite: {counts}. The gap's figures leave those "
            "measurements out, and so may understate overestimation."
        )
    return found


def summary(results: Results) -> str:
    """The verdicts as plain text."""
    lines: list[str] = []
    for setting in results.settings:
        said = [*findings(results, setting), overestimation(results, setting), *warnings(results, setting)]
        label = setting_label(results, setting)
        lines += [label, *(f"  {line}" for line in said)] if label else map(str, said)
    causes: dict[str, list[str]] = {}
    for name, traceback in results.failures.items():
        causes.setdefault(traceback.strip().splitlines()[-1], []).append(name)
    for cause, (first, *others) in causes.items():
        lines.append(f"Run {first}{f' and {len(others)} more' if others else ''} failed: {cause}")
    if results.unfinished:
        lines.append(f"Unfinished runs: {len(results.unfinished)}. Run the study again to complete them.")
    return "\n".join(lines)
