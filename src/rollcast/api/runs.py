"""Describe what a run has saved."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollcast.settings.overrides import Overrides


def inspect(path: str, overrides: "Overrides") -> dict[str, Any]:
    """Describe a run, a trial, a checkpoint, a policy or a dataset, as plain data."""
    from rollcast.report import summary

    return summary.inspect(path, overrides)


def report(runs: Sequence[str], out: Path | None) -> Path:
    """Write one HTML page about the runs, and return its path."""
    from rollcast.report import page

    return page.write(runs, out)
