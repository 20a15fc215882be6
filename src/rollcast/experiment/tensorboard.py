"""Write a trial's metrics as TensorBoard events, on an env-step axis."""

import time

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from rollcast.storage.history import History, Row
from rollcast.storage.runs import TrialFolder


class EventFile:
    def __init__(self, folder: TrialFolder, iteration: int, rewound: History | None) -> None:
        """If a resume cut the history to `rewound`, rewrite the events so that none repeats."""
        if rewound:
            folder.remove_event_files()
        name = f"events.out.tfevents.{int(time.time())}.{iteration:06d}"
        self._writer = RecordWriter(str(folder.path / name))
        self._writer.write(Event(file_version="brain.Event:2").SerializeToString())
        for row in rewound or ():
            self.add(row)

    def add(self, row: Row) -> None:
        # One event per row: `SummaryWriter` sends each number through a queue on its own.
        values = [
            Summary.Value(tag=key, simple_value=value)
            for key, value in row.items()
            if isinstance(value, int | float) and key != "timestamp"
        ]
        step = row["num_env_steps_sampled_lifetime"]
        event = Event(wall_time=row["timestamp"], step=step, summary=Summary(value=values))
        self._writer.write(event.SerializeToString())
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
