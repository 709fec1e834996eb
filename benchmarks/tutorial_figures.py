"""Draw the tutorial's two pictures: python -m benchmarks.tutorial_figures"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

IMAGES = Path(__file__).parents[1] / "docs" / "images"
PLAIN, OURS = "#D55E00", "#0072B2"


def double_figure(rng: np.random.Generator, trials: int = 100_000) -> Figure:
    """Every action is worth 0, and two networks estimate each with independent errors of size 1."""
    online, target = rng.normal(size=(2, trials, 32))

    def next_values(selector: np.ndarray, actions: int) -> np.ndarray:
        return target[np.arange(trials), selector[:, :actions].argmax(axis=1)]

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    spread, growth = figure.subplots(1, 2)
    counts = [1, 2, 4, 8, 16, 32]
    for name, selector, color in [("DQN", target, PLAIN), ("Double", online, OURS)]:
        spread.hist(next_values(selector, 4), np.linspace(-4, 4, 65), color=color, alpha=0.6, label=name)
        growth.plot(counts, [next_values(selector, count).mean() for count in counts], "o-", color=color)
    spread.axvline(0, color="black", linestyle="--", label="True value")
    spread.set(title="With 4 actions", xlabel="Estimated value of the next state", yticks=[])
    spread.legend(frameon=False, loc="upper left")
    growth.set(title="With more actions", xlabel="Actions", ylabel="Mean overestimate", xscale="log")
    growth.set_xticks(counts, map(str, counts))
    growth.minorticks_off()
    return figure


def dueling_figure(rng: np.random.Generator, actions: int = 8, updates: int = 12) -> Figure:
    """Two tables learn one state's Q from the same noisy returns, by gradient steps of the same rate."""
    truth = 10 + rng.normal(0, 0.5, actions)
    plain, advantages, value = np.zeros(actions), np.zeros(actions), 0.0
    taken = rng.integers(actions, size=updates)
    for action in taken:
        observed, one_hot = truth[action] + rng.normal(), np.eye(actions)[action]
        plain += 0.25 * (observed - plain[action]) * one_hot
        step = 0.25 * (observed - (value + advantages[action] - advantages.mean()))
        value += step
        advantages += step * (one_hot - 1 / actions)

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, title, q_values, color in [
        (left, "Plain: an update moves one action", plain, PLAIN),
        (right, "Dueling: it also moves V, which all share", value + advantages - advantages.mean(), OURS),
    ]:
        axes.bar(range(actions), q_values, color=color, alpha=0.6, label=f"After {updates} updates")
        axes.plot(truth, "_", color="black", markersize=24, markeredgewidth=2, label="True Q")
        axes.set_xticks(range(actions), np.bincount(taken, minlength=actions))
        axes.set(title=title, xlabel="How often each action was taken", ylim=(0, 14))
        axes.legend(frameon=False, ncols=2, loc="upper center", handletextpad=1.2)
    left.set_ylabel("Q")
    return figure


if __name__ == "__main__":
    for name, draw in [("why_double", double_figure), ("why_dueling", dueling_figure)]:
        draw(np.random.default_rng(0)).savefig(IMAGES / f"{name}.png", dpi=110)
