"""Messages between the sweep controller and a running trial."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

from rollcast.storage.history import Row
from rollcast.storage.runs import RunFolder, TrialFolder


@dataclasses.dataclass(frozen=True, repr=False)
class TrialRequest:
    """Asks an actor to train one trial, from its latest checkpoint if it has one."""

    location: str
    """The run's path or URL."""
    trial_id: str
    working_folder: Path
    experiment: dict[str, Any]
    bundles: list[dict[str, float]]
    metric: str
    mode: Literal["max", "min"] | None
    """Which end of `metric` is better. None for a single run that goes by its highest return."""
    records_videos: bool = False
    milestones: list[int] = dataclasses.field(default_factory=list)
    """The env steps or updates at which to evaluate, save and report, for the scheduler."""
    reports_each_iteration: bool = False
    """For Tune's schedulers, stoppers and callbacks, which may ask for a pause after any."""
    pause_at: int | None = None
    inherit_at: int | None = None
    """The iteration at which a PBT member loads the donor's checkpoint from its own folder."""

    @property
    def run(self) -> RunFolder:
        """The run's folder, as the trial's node sees it."""
        return RunFolder.at(self.location, "trial")

    @property
    def folder(self) -> TrialFolder:
        return self.run.trial(self.trial_id)

    def __repr__(self) -> str:
        return self.trial_id  # Tune builds names from this


@dataclasses.dataclass(frozen=True)
class TrialResult:
    state: Literal["training", "paused", "finished"]
    progress: dict[str, Any]
    latest: Row
    """The last value of every metric."""
    score: float | None
    milestones: list[int]
    """The milestones that the last iteration passed."""
    notices: list[str] = dataclasses.field(default_factory=list)
