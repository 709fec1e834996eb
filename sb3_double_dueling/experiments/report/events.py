"""A finished run as a TensorBoard run."""

from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from sb3_double_dueling.common.files import atomic_write

# The same tags as PredictionGapCallback's.
_TAGS = {
    "gap": "gap/mean",
    "predicted": "gap/predicted",
    "realized": "gap/realized",
    "start_gap": "gap/start",
    "score": "gap/score",
}


def write_events(folder: Path, name: str, record: dict[str, Any]) -> None:
    """Write a run's evaluations beneath ``folder/tensorboard``, unless they are there already."""
    path = folder / "tensorboard" / name / f"events.out.tfevents.{int(record['started'])}"
    if path.exists():
        return
    with atomic_write(path) as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=record["started"], file_version="brain.Event:2").SerializeToString())
        for row in record["evaluations"]:
            summary = Summary(
                value=[Summary.Value(tag=tag, simple_value=row[key]) for key, tag in _TAGS.items()]
            )
            wall_time = (
                record["started"] + record["seconds"] * row["step"] / record["evaluations"][-1]["step"]
            )
            writer.write(Event(wall_time=wall_time, step=row["step"], summary=summary).SerializeToString())
