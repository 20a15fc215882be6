"""The content of `trial.json`: a trial's hyperparameters and status. Only the driver writes it."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Literal

from rollcast import metrics
from rollcast.formatting import parameters
from rollcast.settings.redaction import redacted
from rollcast.settings.study import Cell

Status = Literal["PENDING", "RUNNING", "PAUSED", "TERMINATED", "ERROR"]  # Tune's words
Phase = Literal["search", "confirm", "score", "superseded"]
EndedBy = Literal["stop", "scheduler", "time_budget"]


@dataclasses.dataclass
class TrialRecord:
    id: str
    seed: int
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The value of each search space, by its dotted name."""
    phase: Phase = "search"
    """A study is compared by its `score` trials. Those of a setting that a resumed search no longer
    chooses are `superseded`."""
    proposal: int = 0
    """The index of the searcher's proposal that this trial tries."""
    status: Status = "PENDING"
    ended_by: EndedBy | None = None
    ended_by_stopper: bool = False
    """Whether `sweep.stopper` ended it. That counts as its `stop`, but a resume cannot lift it."""
    error: str | None = None
    metric: str | None = None
    """The key in its history that the sweep's metric stands for."""
    score: float | None = None
    """The latest value of that metric, as of the last change of status."""
    estimate: dict[str, Any] = dataclasses.field(default_factory=dict)
    """If the score is an estimate of the return, all that came with it, such as its interval or
    why there is none. Version 1 has no such scores."""
    changes: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """PBT: how `params` changed on the way to these weights, and when at which step or update."""
    exploits: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """PBT: when this trial took over another's weights, whose, and with what `params`."""
    first_params: dict[str, Any] | None = None
    """PBT: its own `params`, once it has taken over another's."""
    scheduled_until: int | None = None
    """The last milestone at which the scheduler has decided. Version 1 did not record this."""
    generation: int = 0
    """PBT: how many rounds of selection it has been through."""
    pack: int | None = None
    """Its entry in the run's `packs.json`, if it is to train in a pack. Version 1 has none."""
    slot: int | None = None
    """Its place in that pack, which it keeps."""
    left_pack: bool = False
    """Whether it has had to go on alone."""
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    """All settings, as they were when it last started."""
    method: str | None = None
    """Its name under a study's `methods`."""
    env_name: str | None = None
    """Its name under a study's `envs`, or its value of `env` if that is a search space."""

    def __post_init__(self) -> None:
        if self.env_name is None:
            self.env_name = self.params.get("env")

    def take_score(self, latest: Mapping[str, Any]) -> None:
        """`latest` has the last value of each of its metrics."""
        self.score = latest.get(self.metric or "")
        self.estimate = metrics.estimate_in(latest) if self.is_estimated else {}

    @property
    def is_estimated(self) -> bool:
        return self.metric == metrics.ESTIMATED_RETURN

    @property
    def why_no_estimate(self) -> str | None:
        """Why the logs cannot tell its return, if that was tried and is to be its score."""
        return self.estimate.get("why_no_estimate")

    @property
    def cell(self) -> Cell:
        return Cell(self.method, self.env_name)

    @property
    def setting(self) -> str:
        """Equal for trials that differ only in their seed."""
        return json.dumps([self.params, self.changes, self.method, self.env_name], default=str)

    def describe(self, params: dict[str, Any]) -> str:
        """Return its method, its env and these of its params as one line, without secrets."""
        label = "" if "env" in params else self.cell.label
        return f"{label} {parameters(redacted(params))}".strip()

    @property
    def latest_params(self) -> dict[str, Any]:
        return self.params | (self.changes[-1]["params"] if self.changes else {})

    def params_at(self, clock: str, position: int) -> dict[str, Any]:
        """Return the params that this trial itself trained with from that env step or update."""
        params = self.first_params or self.params
        for step in self.exploits or self.changes:
            if step[clock] <= position:
                params = params | step["params"]
        return params
