"""A sweep's progress on stderr: a line for each trial that ends, and how far the whole is."""

import sys
import time
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from rollcast.experiment.messages import TrialResult
from rollcast.formatting import number, parameters
from rollcast.storage.records import TrialRecord
from rollcast.sweep.controller import SweepController

_LINE_INTERVAL_S = 10.0
_MOST_SHOWN = 12


class SweepDisplay:
    def __init__(self, controller: SweepController) -> None:
        self._controller = controller
        self._console = Console(file=sys.stderr, highlight=False)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._running: dict[str, str] = {}
        self._printed_at = time.monotonic()

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._live.stop()

    def on_result(self, trial: TrialRecord, result: TrialResult) -> None:
        metric, clock = self._controller.spec.sweep.metric, self._controller.spec.clock
        position = f"{result.progress[clock]:,} {clock.removeprefix('env_')}"
        ranked = f"{position}  {metric} {number(result.score)}"
        self._running[trial.id] = self._line(trial, ranked)
        if trial.status != "RUNNING":
            del self._running[trial.id]
        if trial.status == "TERMINATED":
            verb = "stopped" if trial.ended_by == "scheduler" else "finished"
            self._print(f"{self._count()}  {self._line(trial, f'{verb} at {ranked}')}")
        if self._console.is_terminal:
            lines = [f"{self._count()} trials", *list(self._running.values())[:_MOST_SHOWN]]
            self._live.update(Text("\n".join(lines), no_wrap=True), refresh=True)
        elif time.monotonic() - self._printed_at >= _LINE_INTERVAL_S:
            self._print(f"{self._count()}  {self._line(trial, f'is at {ranked}')}")

    def on_failure(self, trial: TrialRecord) -> None:
        self._running.pop(trial.id, None)
        if trial.error:
            self._print(f"{self._count()}  {self._line(trial, 'failed')}\n{trial.error}")

    def _line(self, trial: TrialRecord, what: str) -> str:
        name = "confirming trial" if trial.phase == "confirm" else "trial"
        return f"{name} {trial.id} {what}  {parameters(trial.latest_params)}".rstrip()

    def _count(self) -> str:
        trials = self._controller.trials.values()
        ended = sum(trial.status in ("TERMINATED", "ERROR") for trial in trials)
        return f"{ended}/{self._controller.expected_trials}"

    def _print(self, line: str) -> None:
        self._printed_at = time.monotonic()
        print(line, file=sys.stderr)
