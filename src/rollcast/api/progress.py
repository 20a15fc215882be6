"""Show progress on stderr: redrawn in a terminal, and as a line now and then in a log."""

import collections
import datetime
import itertools
import shlex
import sys
import time
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rollcast.experiment.messages import TrialResult
from rollcast.experiment.spec import ExperimentSpec
from rollcast.formatting import number
from rollcast.metrics import ESTIMATED_RETURN, EVALUATION_RETURN, TRAINING_RETURN
from rollcast.storage.history import Row
from rollcast.storage.records import TrialRecord
from rollcast.sweep.controller import SweepController

_LINE_INTERVAL_S = 2.0
_SWEEP_LINE_INTERVAL_S = 10.0
_MAX_TRIALS_SHOWN = 12
_REDRAW_INTERVAL_S = 0.1
_RATE_WINDOW = 40  # reports
_RETURNS = {
    TRAINING_RETURN: "return",
    EVALUATION_RETURN: "evaluation",
    ESTIMATED_RETURN: "estimated return",
}
_GROUPS = {
    "learners/default_policy/": "",
    "learners/curiosity/": "curiosity ",
    "baseline_": "baseline ",
    "self_play/": "self-play ",
    "env_runners/module_episode_returns_mean/": "return of ",
    "env_runners/episode_": "",
    "env_runners/info/": "info ",
    "evaluation/env_runners/episode_": "evaluation ",
    "evaluation/env_runners/info/": "evaluation info ",
    "timers/": "",
}


def start(controller: SweepController, redraws: bool) -> "ProgressDisplay | SweepDisplay":
    """Say what trains, and return its display. Without `redraws`, that only adds lines."""
    spec = controller.spec
    what = f"{controller.expected_trials} trials of " if spec.is_sweep else ""
    print(f"Training {what}{spec.summary} in {shlex.quote(str(controller.run))}", file=sys.stderr)
    console = Console(file=sys.stderr, highlight=False, force_terminal=None if redraws else False)
    return SweepDisplay(controller, console) if spec.is_sweep else ProgressDisplay(spec, console)


class Silent:
    def on_result(self, trial: TrialRecord, result: TrialResult) -> None: ...

    def on_failure(self, trial: TrialRecord) -> None: ...


class ProgressDisplay:
    def __init__(self, spec: ExperimentSpec, console: Console) -> None:
        stop, self._clock = spec.stop, spec.clock
        self._limits = {k: v for k, v in stop.limits().items() if not k.endswith("_return")}
        self._scores = _RETURNS | {m.key: m.label for m in spec.description.error_metrics}
        self._console = console
        self._live = Live(console=self._console, auto_refresh=False)
        self._latest: Row = {}
        self._reports: collections.deque[tuple[float, Row]] = collections.deque(maxlen=_RATE_WINDOW)
        self._printed_at = -float("inf")

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._live.stop()
        elif self._latest:
            print(self._summary(), file=sys.stderr)
            self._console.print(self._metrics())

    def on_failure(self, trial: TrialRecord) -> None:
        """The caller gives the cause once the display has closed."""

    def on_result(self, trial: TrialRecord, result: TrialResult) -> None:
        now, progress, self._latest = time.monotonic(), result.progress, result.latest
        self._reports.append((now, progress))
        if not self._latest:
            return
        if self._console.is_terminal:
            shares = [progress[name] / limit for name, limit in self._limits.items()]
            bar = [ProgressBar(1, max(shares), width=60)] if shares else []
            self._live.update(Group(self._metrics(), *bar, Text(self._summary())), refresh=True)
        elif now - self._printed_at >= _LINE_INTERVAL_S:
            self._printed_at = now
            end = "\r" if self._console.is_jupyter else "\n"  # a notebook overwrites the line
            print(self._summary(), file=sys.stderr, end=end, flush=True)

    def _rate(self, name: str) -> float:
        """Return a counter's rate per second of wall time, or of training time at first."""
        (then, first), (now, last) = self._reports[0], self._reports[-1]
        if last[name] > first[name]:
            return float((last[name] - first[name]) / (now - then))
        return float(last[name] / last["time_s"]) if last["time_s"] else 0.0

    def _summary(self) -> str:
        progress, latest = self._reports[-1][1], self._latest
        unit = self._clock.removeprefix("env_")
        parts = [f"{progress[self._clock]:,} {unit}"]
        parts += [
            f"{name} {number(latest[key])}" for key, name in self._scores.items() if key in latest
        ]
        parts.append(f"{self._rate(self._clock):,.0f} {unit}/s")
        rates = {name: rate for name in self._limits if (rate := self._rate(name))}
        if rates:  # RLlib's asynchronous algorithms may have sampled nothing yet
            left = min((self._limits[name] - progress[name]) / rate for name, rate in rates.items())
            parts.append(f"{datetime.timedelta(seconds=round(min(max(left, 0), 1e9)))} left")
        return "  ".join(parts)

    def _metrics(self) -> Table:
        cells = [
            (Text(label + _shortened(key.removeprefix(prefix)), style="dim"), Text(number(value)))
            for prefix, label in _GROUPS.items()
            for key, value in self._latest.items()
            if key.startswith(prefix)
        ]
        table = Table.grid(padding=(0, 1))
        for _ in range(2):
            table.add_column(overflow="fold")
            table.add_column(justify="right", min_width=9)
        half = (len(cells) + 1) // 2
        for left, right in itertools.zip_longest(cells[:half], cells[half:], fillvalue=()):
            table.add_row(*left, *right)
        return table


def _shortened(name: str) -> str:
    return name.replace("default_optimizer_", "").replace("gradients_global", "gradient")


class SweepDisplay:
    """Prints a line for each trial that ends, and shows how far the running ones are."""

    def __init__(self, controller: SweepController, console: Console) -> None:
        self._controller, self._console = controller, console
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._running: dict[str, tuple[TrialRecord, TrialResult]] = {}
        self._is_terminal = console.is_terminal
        self._printed_at, self._drawn_at = time.monotonic(), -float("inf")

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._live.stop()

    def on_result(self, trial: TrialRecord, result: TrialResult) -> None:
        """A pack reports a thousand trials at once, so text is made only when it is shown."""
        self._running[trial.id] = trial, result
        if trial.status != "RUNNING":
            del self._running[trial.id]
        if trial.status == "TERMINATED":
            verb = "stopped" if trial.ended_by == "scheduler" else "finished"
            self._print(f"{self._count()}  {self._status(trial, result, f'{verb} at ')}")
        now = time.monotonic()
        if self._is_terminal and now - self._drawn_at >= _REDRAW_INTERVAL_S:
            shown = itertools.islice(self._running.values(), _MAX_TRIALS_SHOWN)
            lines = [f"{self._count()} trials", *itertools.starmap(self._status, shown)]
            self._live.update(Text("\n".join(lines), no_wrap=True), refresh=True)
            self._drawn_at = time.monotonic()
        elif not self._is_terminal and now - self._printed_at >= _SWEEP_LINE_INTERVAL_S:
            self._print(f"{self._count()}  {self._status(trial, result, 'is at ')}")

    def _status(self, trial: TrialRecord, result: TrialResult, verb: str = "") -> str:
        own = self._controller.spec.spec_of(trial)
        metric, clock = own.sweep.metric, own.clock
        position = f"{result.progress[clock]:,} {clock.removeprefix('env_')}"
        return self._line(trial, f"{verb}{position}  {metric} {number(result.score)}")

    def on_failure(self, trial: TrialRecord) -> None:
        self._running.pop(trial.id, None)
        if trial.error:
            self._print(f"{self._count()}  {self._line(trial, 'failed')}\n{trial.error}")

    def _line(self, trial: TrialRecord, what: str) -> str:
        name = "confirming trial" if trial.phase == "confirm" else "trial"
        return f"{name} {trial.id} {what}  {trial.describe(trial.latest_params)}".rstrip()

    def _count(self) -> str:
        trials = self._controller.trials.values()
        ended = sum(trial.status in ("TERMINATED", "ERROR") for trial in trials)
        return f"{ended}/{self._controller.expected_trials}"

    def _print(self, line: str) -> None:
        self._printed_at = time.monotonic()
        print(line, file=sys.stderr)
