"""Messages between a launcher and the process that runs a trial or a pack."""

import dataclasses
from pathlib import Path

from rollcast.errors import CannotPack
from rollcast.experiment.failures import TrialFailure
from rollcast.experiment.messages import TrialRequest, TrialResult


@dataclasses.dataclass(frozen=True)
class Orders:
    """What to change before training up to the next report."""

    size: int | None
    """The pack's size, or None for a single trial."""
    is_fused: bool
    removed: list[str]
    added: dict[int, TrialRequest]
    """By slot."""
    pausing: list[str]


@dataclasses.dataclass(frozen=True)
class Report:
    outcomes: dict[str, TrialResult | TrialFailure | CannotPack]
    """By trial id."""
    notices: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, repr=False)
class PackRequest:
    """Asks Tune for an actor, which then gets a pack's `Orders`."""

    number: int
    working_folder: Path
    bundles: list[dict[str, float]]

    def __repr__(self) -> str:
        return f"pack{self.number}"  # Tune builds names from this
