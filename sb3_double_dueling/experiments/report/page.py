"""Write a study's report: one self-contained page, and a TensorBoard run for each run."""

import base64
import io
import re
import shlex
from importlib.resources import files
from pathlib import Path

import jinja2
from matplotlib.figure import Figure
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from sb3_double_dueling.common.files import atomic_write
from sb3_double_dueling.experiments import statistics
from sb3_double_dueling.experiments.folder import LABELS, MEASURES, write_text
from sb3_double_dueling.experiments.report import figures, verdict
from sb3_double_dueling.experiments.results import Results


def write_report(results: Results) -> Path:
    """Write ``report.html``, the CSV files and any missing TensorBoard runs into the study's folder."""
    results.write_csv()
    for name, record in results.records.items():
        write_events(results.path, name, record)
    source = files(__package__).joinpath("report.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    helpers = dict(figures=figures, verdict=verdict, statistics=statistics, labels=LABELS, image=_image)
    # One example of each kind of caveat that the runs' last measurements gave.
    notes = {re.sub(r"[-+\d.,e]+", "", note): note for r in results.records.values() for note in r["notes"]}
    page = template.render(helpers, results=results, notes=notes.values())
    write_text(results.path / "report.html", page)
    return results.path / "report.html"


def closing_words(results: Results) -> str:
    """The verdicts, and where to look for more."""
    report, curves = results.path / "report.html", shlex.quote(str(results.path / "tensorboard"))
    return f"{verdict.summary(results)}\n\nReport: {report}\nCurves: tensorboard --logdir {curves}"


def write_events(folder: Path, name: str, record: dict) -> None:
    """Write a run's evaluations beneath ``folder/tensorboard``, unless they are there already."""
    path = folder / "tensorboard" / name / f"events.out.tfevents.{int(record['started'])}"
    if path.exists():
        return
    with atomic_write(path) as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=record["started"], file_version="brain.Event:2").SerializeToString())
        for row in record["evaluations"]:
            values = [Summary.Value(tag=f"gap/{tag}", simple_value=row[key]) for key, tag in MEASURES.items()]
            time = record["started"] + record["seconds"] * row["step"] / record["evaluations"][-1]["step"]
            event = Event(wall_time=time, step=row["step"], summary=Summary(value=values))
            writer.write(event.SerializeToString())


def _image(figure: Figure) -> str:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=130)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
