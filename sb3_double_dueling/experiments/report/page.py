"""The report: one self-contained page, built from a study's files alone."""

import base64
import io
import json
import re
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from sb3_double_dueling.experiments.folder import LABELS, write_text
from sb3_double_dueling.experiments.report import figures, verdict
from sb3_double_dueling.experiments.report.events import write_events
from sb3_double_dueling.experiments.results import Results
from sb3_double_dueling.experiments.statistics import FALSE_CLAIM_RATE, interquartile_mean, mean_interval


def write_report(results: Results) -> Path:
    """Write ``report.html``, the CSV files and any missing TensorBoard runs into the study's folder.

    :return: The page's path.
    """
    results.write_csv()
    for name, record in results.records.items():
        write_events(results.path, name, record)
    source = files(__package__).joinpath("report.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = template.render(
        results=results,
        env=results.definition["env"],
        false_claims=f"{FALSE_CLAIM_RATE:.0%}",
        sections=[_section(results, setting) for setting in results.settings],
        sweep=_image(figures.sweep(results)) if len(results.settings) > 1 else None,
        settings=_settings(results),
        notes=_notes(results),
        versions=versions(results),
    )
    write_text(results.path / "report.html", page)
    return results.path / "report.html"


def _section(results: Results, setting: str) -> dict[str, Any]:
    runs = results.runs[results.runs["setting"] == setting]
    rows = [
        [
            LABELS[str(variant)],
            len(group),
            verdict.with_interval(*mean_interval(group["score"])),
            verdict.number(interquartile_mean(group["score"])),
            verdict.with_interval(*mean_interval(group["best_score"])),
            verdict.with_interval(*mean_interval(group["final_gap"]), "+"),
            verdict.with_interval(*mean_interval(group["mean_gap"]), "+"),
            f"{group['parameters'].max():,}",
        ]
        for variant, group in runs.groupby("variant", sort=False)
    ]
    return {
        "label": verdict.setting_label(results, setting),
        "score": verdict.findings(results, setting),
        "gap": [verdict.overestimation(results, setting), *verdict.findings(results, setting, "mean_gap")],
        "warnings": verdict.warnings(results, setting),
        "size_ratio": runs["parameters"].max() / runs["parameters"].min(),
        "rows": rows,
        "curves": _image(figures.curves(results, setting)),
        "calibration": _image(figures.calibration(results, setting)),
        "metrics": _image(figures.own_metrics(results, setting)),
    }


def _image(figure: Figure | None) -> str | None:
    if figure is None:
        return None
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _settings(results: Results) -> dict[str, str]:
    definition = dict(results.definition)
    hyperparams = definition.pop("hyperparams")
    settings = (
        {key: value for key, value in definition.items() if value} | {"source": results.origin} | hyperparams
    )
    return {
        key: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for key, v in settings.items()
    }


def _notes(results: Results) -> list[str]:
    """One example of each kind of caveat that the runs' last measurements gave."""
    notes = [note for record in results.records.values() for note in record["notes"]]
    return list({re.sub(r"[-+\d.,e]+", "", note): note for note in notes}.values())


def versions(results: Results) -> dict[str, str]:
    found: dict[str, set[str]] = {}
    for record in results.records.values():
        for package, version in record["versions"].items():
            found.setdefault(package, set()).add(version)
    return {package: " and ".join(sorted(versions)) for package, versions in found.items()}
