"""Write a study's report: one self-contained page, its figures, and a TensorBoard run for each run."""

import base64
import math
import re
import shlex
import warnings
from functools import partial
from importlib.resources import files
from pathlib import Path

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from sb3_double_dueling import experiments
from sb3_double_dueling.common.files import atomic_write
from sb3_double_dueling.experiments import design
from sb3_double_dueling.experiments.folder import MEASURES, file_name, write_text
from sb3_double_dueling.experiments.report import figures, verdict
from sb3_double_dueling.experiments.results import Results

# Names stay text, fonts are those that journals take, and the same runs give the same files.
_STYLE: dict = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42}
_STYLE |= {"svg.fonttype": "none", "svg.hashsalt": "report"}
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


def write_report(results: Results) -> Path:
    """Write ``report.html``, its figures, the CSV files and any missing TensorBoard runs."""
    results.write_csv()
    for name, record in results.records.items():
        write_events(results.path, name, record)
    helpers = dict(figures=figures, verdict=verdict, design=design, image=partial(_image, results.path))
    # One example of each kind of caveat that the runs' last measurements gave.
    notes = {re.sub(r"[-+\d.,e]+", "", note): note for r in results.records.values() for note in r["notes"]}
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a browser has more fonts
        values = dict(results=results, notes=notes.values(), settings=_settings(results))
        page = render("report/report.html", **helpers, **values)
    write_text(results.path / "report.html", page)
    return results.path / "report.html"


def render(template: str, **values: object) -> str:
    """Fill in a template, given by its path in ``experiments``. Values are escaped."""
    loader = jinja2.FunctionLoader(lambda path: (files(experiments) / path).read_text("utf-8"))
    pages = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    return pages.get_template(template).render(values)


def closing_words(results: Results) -> str:
    """The scores, the verdicts, and where to look for more."""
    report, curves = results.path / "report.html", shlex.quote(str(results.path / "tensorboard"))
    return f"{verdict.summary(results)}\n\nReport: {report}\nCurves: tensorboard --logdir {curves}"


def write_events(folder: Path, name: str, record: dict) -> None:
    """Write a run's evaluations beneath ``folder/tensorboard``, unless they are there already."""
    if (path := folder / "tensorboard" / name).exists():
        return
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(path) as writer:
        for row in record["evaluations"]:
            time = record["started"] + record["seconds"] * row["step"] / record["evaluations"][-1]["step"]
            for key, tag in MEASURES.items():
                if not math.isnan(row[key]):
                    writer.add_scalar(f"gap/{tag}", row[key], row["step"], time)


def _settings(results: Results) -> tuple[dict, pd.DataFrame]:
    """The settings that all arms share, and a column for each arm with the others."""
    arms = {results.label(cell): cell.config for cell in results.design.cells}
    table = pd.DataFrame({arm: {key: str(x) for key, x in config.items()} for arm, config in arms.items()})
    is_shared = table.nunique(axis=1, dropna=False) == 1
    study: dict = {key: value for key, value in results.definition.items() if value} | {
        "source": results.origin
    }
    given = {"algo": study.pop("algo", "")} | study.pop("hyperparams", {})  # all that format 1 has
    shared = table[is_shared].iloc[:, 0].to_dict() if len(table) else given
    return study | shared, table[~is_shared].fillna("")


def _image(folder: Path, name: str, figure: Figure) -> str:
    """Save a figure in each format, and return it as a URL that holds it."""
    stem = folder / "figures" / file_name(name)
    for suffix, metadata in _UNDATED.items():
        with atomic_write(f"{stem}.{suffix}") as file:
            figure.savefig(file, format=suffix, metadata=metadata)
        figure.set_layout_engine(None)  # the first format's layout serves the second
    return "data:image/svg+xml;base64," + base64.b64encode(Path(f"{stem}.svg").read_bytes()).decode()
