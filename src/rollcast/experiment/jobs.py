"""What the driver and a trial tell each other."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

from rollcast.storage.history import Row
from rollcast.storage.runs import RunFolder, TrialFolder


@dataclasses.dataclass(frozen=True, repr=False)
class Job:
    """Train one trial from its latest checkpoint on."""

    run: RunFolder
    folder: TrialFolder
    working_folder: Path
    experiment: dict[str, Any]
    bundles: list[dict[str, float]]
    metric: str
    milestones: list[int] = dataclasses.field(default_factory=list)
    """Where on the algorithm's clock to evaluate, save and report at once, for a scheduler."""
    pause_at: int | None = None
    inherit_at: int | None = None
    """If the trial stands at this iteration, it first takes over its folder's inheritance."""

    @property
    def trial_id(self) -> str:
        return self.folder.path.name

    def __repr__(self) -> str:
        return self.trial_id  # Tune builds names from this


@dataclasses.dataclass(frozen=True)
class News:
    state: Literal["training", "paused", "finished"]
    progress: dict[str, Any]
    latest: Row
    """The last value of every metric."""
    score: float | None
    milestones: list[int]
    """Those that the last iteration passed."""
    notices: list[str] = dataclasses.field(default_factory=list)
