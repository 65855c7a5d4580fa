"""A copy of the metrics for TensorBoard, if that is installed."""

import importlib.util
import time
from pathlib import Path
from typing import Any


def append_events(path: Path, lines: list[dict[str, Any]]) -> None:
    """Appends an event for each line of metrics, with its `epoch` as the step."""
    if not importlib.util.find_spec("tensorboard"):
        return
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    # TensorBoard's usual writer would hide a full disk in a thread, and name the file by the host.
    with path.open("ab") as file:
        for line in lines:
            event = Event(wall_time=time.time(), step=line["epoch"])
            for name in sorted(line.keys() - {"epoch"}):
                event.summary.value.add(tag=name, simple_value=line[name])
            RecordWriter(file).write(event.SerializeToString())
