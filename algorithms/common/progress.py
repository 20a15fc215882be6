"""What the driver keeps count of."""

import collections
import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any

from rollcast.envs.playing import Episodes
from rollcast.learning.collector import Report
from rollcast.settings.sections import EnvironmentSettings
from rollcast.storage import trees


@dataclasses.dataclass
class Progress:
    """The quantities that an experiment's `stop` can name."""

    iterations: int = 0
    env_steps: int = 0
    updates: int = 0
    time_s: float = 0.0
    training_return: float | None = None
    episode_return: float | None = None
    """The score of the present weights. With an evaluation interval, None between evaluations."""
    scored_on: str = ""
    """See `score_basis`."""


def score_basis(stored: dict[str, Any], evaluates: bool) -> str:
    """A digest of the settings that decide what a return means. Only like scores are compared."""
    keys = [key for key in EnvironmentSettings.names() if key != "python_path"]
    basis = [stored[key] for key in (*keys, "evaluation_config")]
    if target := stored.get("target_return"):
        basis.append(target[0] if isinstance(target, list) else target)
    text = json.dumps(trees.split([evaluates, *basis])[0])
    return hashlib.sha256(text.encode()).hexdigest()[:12]


class RecentEpisodes:
    def __init__(self, size: int) -> None:
        self._episodes: collections.deque[tuple[float, int]] = collections.deque(maxlen=size)
        self.lifetime_count = 0

    def add(self, reports: Sequence[Report]) -> None:
        # In the order they ended, so that a full window does not favour the last runner.
        ended = sorted((e for report in reports for e in report.episodes), key=lambda e: e[0])
        self._episodes.extend((total, length) for _, total, length in ended)
        self.lifetime_count += len(ended)

    def episodes(self) -> Episodes:
        return Episodes([total for total, _ in self._episodes], [n for _, n in self._episodes])

    def state(self) -> dict[str, Any]:
        return {**vars(self.episodes()), "lifetime_count": self.lifetime_count}

    def restore(self, state: dict[str, Any]) -> None:
        self._episodes.clear()
        self._episodes.extend(zip(state["returns"], state["lengths"], strict=True))
        self.lifetime_count = state["lifetime_count"]
