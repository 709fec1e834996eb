"""The report's plots. They use no pyplot, so they need no display and leave the user's figures alone."""

import textwrap
from collections.abc import Iterator, Mapping
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_double_dueling.experiments.design import LABELS
from sb3_double_dueling.experiments.report.verdict import ranked, subject
from sb3_double_dueling.experiments.results import Results
from sb3_double_dueling.experiments.statistics import mean_interval
from sb3_double_dueling.gap.plot import draw_calibration

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_PALETTE = ("#555555", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
#: The most arms in one plot over training.
MOST_LINES = 12
#: For each line's name in a table: its label, colour and dashes.
Styles = Mapping[str, tuple[str, str, str]]
ABLATION: Styles = {name: (LABELS[name], colour, "-") for name, colour in zip(LABELS, _PALETTE, strict=False)}


def panels(
    count: int, columns: int = 2, height: float = 3.2, width: float = 9.6
) -> tuple[Figure, list[Axes]]:
    rows = -(-count // columns)
    figure = Figure(figsize=(width, height * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _panel(title: str, height: float = 3.2) -> tuple[Figure, Axes]:
    """One plot a figure, so that the page can stack them on a narrow screen."""
    figure, (ax,) = panels(1, 1, height, width=4.8)
    figure.suptitle(_wrapped(title, 44))
    return figure, ax


def _wrapped(text: str, width: int) -> str:
    """Names often differ only in the middle, so they are wrapped and only very long ones are cut."""
    return textwrap.fill(text, width, max_lines=5, placeholder="…")


def _height(labels: list[str]) -> float:
    """Inches for a column of labels."""
    return 0.16 * len(labels) * max(label.count("\n") + 1 for label in labels)


def over_seeds(table: pd.DataFrame, by: list[str], column: str) -> pd.DataFrame:
    """A column's ``mean`` in each group, with ``low`` and ``high`` of its 95% t-interval."""
    rows = [(*key, *mean_interval(values)) for key, values in table.groupby(by, sort=False)[column]]
    return pd.DataFrame(rows, columns=[*by, "mean", "low", "high"])


def draw_bands(ax: Axes, bands: pd.DataFrame, x: str, marker: str = "", styles: Styles = ABLATION) -> None:
    """Draw the result of :func:`over_seeds`, a line for each variant."""
    for variant, rows in bands.dropna(subset="mean").groupby("variant", sort=False):
        label, colour, dashes = styles[str(variant)]
        marks = "o" if len(rows) == 1 else marker
        ax.plot(rows[x], rows["mean"], dashes, color=colour, label=label, marker=marks)
        ax.fill_between(rows[x], rows["low"], rows["high"], color=colour, alpha=0.15, linewidth=0)


def _styles(results: Results, table: pd.DataFrame) -> Styles:
    names = table["variant"].unique()
    looks = cycle((colour, dashes) for dashes in ("-", "--", ":") for colour in _PALETTE)
    own = {name: (name, *look) for name, look in zip(names, looks, strict=False)}
    return {**own, **ABLATION} if results.design.is_ablation else own


def _lines(title: str, label: str, table: pd.DataFrame, column: str, styles: Styles, dot: str = "") -> Figure:
    figure, ax = _panel(title)
    bands = over_seeds(table.sort_values("x", kind="stable"), ["variant", "x"], column)
    draw_bands(ax, bands, "x", dot, styles)
    ax.set_xlabel(label)
    ax.locator_params(axis="x", nbins=5)
    if lines := [line for line in ax.lines if not str(line.get_label()).startswith("_child")]:
        labels = [_wrapped(str(line.get_label()), 60) for line in lines]
        columns = max(52 // (max(map(len, labels)) + 6), 1)
        figure.legend(
            lines, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize="small"
        )
        figure.set_figheight(3.2 + 1.2 * _height(labels[::columns]))
    if "gap" in column:
        ax.axhline(0, color="black", linewidth=0.6)
    return figure


def _intervals(title: str, rows: list[tuple]) -> Figure:
    """A row for each label, estimate and interval."""
    names, estimates, lows, highs = zip(*rows, strict=True)
    labels = [_wrapped(name, 34) for name in names]
    figure, ax = _panel(title, 0.9 + 0.14 * len(rows) + _height(labels))
    ax.hlines(range(len(rows)), lows, highs, color=_PALETTE[1], linewidth=8, alpha=0.3)
    ax.plot(estimates, range(len(rows)), "o", color=_PALETTE[1], clip_on=False)
    ax.set_yticks(range(len(rows)), labels, fontsize="small")
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.locator_params(axis="x", nbins=4)
    return figure


def overview(results: Results) -> Iterator[tuple[str, Figure]]:
    """The arms side by side. Each figure comes with its name."""
    rows = results.scores[["arm", "iqm", "iqm_low", "iqm_high"]].to_numpy()
    iqms = [(results.label(results.cells[arm]), *interval) for arm, *interval in rows]
    yield "iqm", _intervals("Interquartile mean (IQM) of the score", iqms)
    main = [question for question, _ in ranked(results)[0] if question.is_main]
    if chances := [(subject(results, q), *results.improvements[q.setting, q.name]) for q in main]:
        figure = _intervals("Probability of improvement", chances)
        figure.axes[0].axvline(0.5, color="black", linewidth=0.6)
        figure.axes[0].set(xlim=(0, 1), xticks=[0, 0.5, 1])
        yield "improvement", figure
    if len(results.settings) > 1 and len(results.design.cells[0].values) == 1:
        table = results.runs.assign(x=results.runs["setting"].map(results.settings.index))
        for name, column in {"Score": "score", "Mean gap": "mean_gap"}.items():
            figure = _lines(name, results.definition["sweep"], table, column, _styles(results, table), "o")
            figure.axes[0].set_xticks(
                range(len(results.settings)), [_wrapped(s, 14) for s in results.settings]
            )
            yield f"sweep-{name}".lower().replace(" ", "-"), figure


def groups(results: Results) -> dict[str, list[str]]:
    """The arms that share plots, under a heading: the best of each setting, or of a plain sweep."""
    is_plain = len({cell.variant for cell in results.cells.values()}) == 1
    found: dict[str, list[str]] = {}
    for arm, cell in results.cells.items():
        found.setdefault("" if is_plain else cell.swept, []).append(arm)
    rank = {arm: place for place, arm in enumerate(results.scores["arm"])}
    return {heading: sorted(arms, key=rank.__getitem__)[:MOST_LINES] for heading, arms in found.items()}


def training(results: Results, heading: str) -> Iterator[tuple[str, Figure]]:
    """One of the :func:`groups`: its score, gap and own metrics over training, and its final calibration."""
    arms, key = groups(results)[heading], "variant" if heading else "arm"
    table, metrics = (each[each["arm"].isin(arms)] for each in (results.evaluations, results.metrics))
    table, metrics = table.assign(variant=table[key]), metrics.assign(variant=metrics[key])
    unit, styles = "episode" if results.definition["episodes"] else "step", _styles(results, table)
    table["x"] = table.groupby(["arm", "evaluation"])[unit].transform("mean")
    yield "score", _lines("Score", f"Training {unit}s", table, "score", styles)
    if arms := [arm for arm in table["arm"].unique() if results.cells[arm].has_gap]:
        yield "gap", _lines("Gap: predicted minus realized", f"Training {unit}s", table, "gap", styles)
    for name, points in metrics.groupby("metric", sort=False):
        yield f"metric-{name}", _lines(str(name), "", points, "value", styles)
    for arm in arms:
        pairs = [pair for run in results.records.values() if run["arm"] == arm for pair in run["calibration"]]
        label, colour, _ = styles[getattr(results.cells[arm], key)]
        figure, ax = _panel(f"Calibration: {label}")
        predicted, realized = np.reshape(pairs, (-1, 2)).T
        draw_calibration(ax, predicted, realized, colour)
        yield f"calibration-{getattr(results.cells[arm], key)}", figure
