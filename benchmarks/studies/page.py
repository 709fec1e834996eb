"""Generate the tables and plots of docs/results.md from the files in benchmarks/results."""

import json
import re
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.studies.definitions import STUDIES, Study
from sb3_double_dueling.common.formats import number, with_interval
from sb3_double_dueling.experiments.design import LABELS, MAIN_ALPHA, SKEWNESS, Cell, Design
from sb3_double_dueling.experiments.report.figures import draw_bands, over_seeds, panels
from sb3_double_dueling.experiments.statistics import Effect, difference, mean_interval

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results"
DOCS = ROOT / "docs"
_BY_EPISODE = ("LEFT (%)", "Q(A, LEFT)", "Training return")
# These describe the runs, so their differences are not effects.
_NOT_COMPARED = ("Episodes", "Parameters")


def write_page(results: Path = RESULTS, docs: Path = DOCS) -> None:
    """Fill the block between each study's marker comments, if it has result files."""
    page = (docs / "results.md").read_text("utf-8")
    (docs / "images").mkdir(exist_ok=True)
    for name, study in STUDIES.items():
        if not (results / name).exists():
            continue
        _plot(study, results / name).savefig(docs / "images" / f"{name}.png", dpi=90)
        before, _, after = re.split(f"<!-- (?:begin|end) {name} -->", page)
        block = _block(name, study, results / name)
        page = f"{before}<!-- begin {name} -->\n{block}\n<!-- end {name} -->{after}"
    (docs / "results.md").write_text(page, "utf-8")


def _read(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, dtype={"setting": str}).fillna({"setting": ""})


def _swept(study: Study) -> str:
    return next(iter(study.arguments.get("sweep", [""]))).removeprefix("env_kwargs.")


def _block(name: str, study: Study, folder: Path) -> str:
    runs, facts = _read(folder / "runs.csv"), json.loads((folder / "study.json").read_text())
    length = f"{facts['hyperparams']['n_timesteps']:,} steps"
    if facts["episodes"]:
        length = f"{facts['episodes']:,} episodes or {length}, whichever comes first"
    return "\n\n".join(
        [
            f"![{facts['env']}: means over seeds with 95% bands](images/{name}.png)",
            f"{runs['seed'].nunique()} seeds of {length}.",
            _table(study, "Variant", list(study.measures), _means(study, runs)),
            _table(study, "Effect", *_effects(study, runs)),
        ]
    )


def _means(study: Study, runs: pd.DataFrame) -> list[list[str]]:
    rows = []
    for (setting, variant), group in runs.groupby(["setting", "variant"], sort=False):
        rows.append([setting, LABELS[variant], *(_mean(group[name]) for name in study.measures)])
        if published := study.published.get(variant):
            cells = [f"*{published[name]}*" if name in published else "" for name in study.measures]
            rows.append([setting, f"*{LABELS[variant]}, published*", *cells])
    return rows


def _mean(values: pd.Series) -> str:
    return number(values.iloc[0]) if values.nunique() == 1 else with_interval(*mean_interval(values))


def _effects(study: Study, runs: pd.DataFrame) -> tuple[list[str], list[list[str]]]:
    columns = [name for name in study.measures if name not in _NOT_COMPARED]
    cells = [
        Cell(variant, {"setting": setting} if setting else {})
        for setting, variant in runs[["setting", "variant"]].drop_duplicates().to_numpy()
    ]
    groups = runs.sort_values("seed").groupby(["setting", "variant"])
    arms = {cell.arm: groups.get_group((cell.setting, cell.variant)) for cell in cells}
    # Each column is a study of its own with one look, at the switches alone.
    questions = [q for q in Design(cells, is_ablation=True).questions if q.measure == "score" and not q.sides]
    rows = []
    for question in questions:
        rows.append([question.setting, question.name])
        for name in columns:
            pairs = [tuple(arms[arm][name].to_numpy(float) for arm in pair) for pair in question.pairs]
            rows[-1].append(
                _effect(difference(pairs, MAIN_ALPHA / len(questions), not question.is_main, SKEWNESS))
            )
    return columns, rows


def _effect(effect: Effect) -> str:
    text = with_interval(effect.estimate, effect.low, effect.high, "+")
    return f"**{text}**" if effect.sign else text if effect.testable else f"{text}, too few seeds"


def _table(study: Study, kind: str, columns: list[str], rows: list[list[str]]) -> str:
    lines = [[_swept(study), kind, *columns], ["---"] * (len(columns) + 2), *rows]
    return "\n".join(f"| {' | '.join(cells if _swept(study) else cells[1:])} |" for cells in lines)


def _plot(study: Study, folder: Path) -> Figure:
    if not study.curves:
        runs = _read(folder / "runs.csv")
        figure, axes = panels(len(study.measures))
        for ax, name in zip(axes, study.measures, strict=True):
            draw_bands(ax, over_seeds(runs, ["variant", "setting"], name), "setting", marker="o")
            ax.set(title=name, xlabel=_swept(study))
    else:
        curves = _read(folder / "curves.csv")
        cells = [(setting, metric) for setting in curves["setting"].unique() for metric in study.curves]
        figure, axes = panels(len(cells), columns=len(study.curves) if len(study.curves) > 1 else len(cells))
        for ax, (setting, metric) in zip(axes, cells, strict=True):
            draw_bands(ax, curves[(curves["setting"] == setting) & (curves["metric"] == metric)], "x")
            ax.set_title(metric + (f"\n{_swept(study)} = {setting}" if setting else ""))
            ax.set_xlabel("Episodes" if metric in _BY_EPISODE else "Steps")
            ax.locator_params(axis="x", nbins=4)
            if metric in study.truth:
                ax.axhline(study.truth[metric], color="black", linestyle="--", linewidth=0.8)
    axes[0].legend(frameon=False)
    return figure


if __name__ == "__main__":
    write_page()
