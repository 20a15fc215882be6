"""The latest training episodes, and the curriculum's level, which they decide."""

import collections
from collections.abc import Sequence
from typing import Any

from rollcast.envs.outcomes import Episodes, Outcome
from rollcast.settings.sampling import SamplingSettings
from rollcast.training.collector import RolloutStats


class RecentEpisodes:
    def __init__(self, settings: SamplingSettings) -> None:
        self._settings, self._size = settings, settings.metrics_num_episodes_for_smoothing
        self._all = collections.deque[Outcome](maxlen=self._size)
        # Apart, so that a rare task's mean covers as many episodes as any other's.
        self._by_task = {name: self._all.copy() for name in settings.task_names}
        self.lifetime_count = 0
        self.level = 0
        """The index of the newest task that a curriculum has unlocked."""

    def add(self, reports: Sequence[RolloutStats]) -> None:
        # In the order they ended, so that a full window does not favour the last runner.
        ended = sorted((e for report in reports for e in report.episodes), key=lambda e: e[0])
        for _, outcome in ended:
            self._all.append(outcome)
            if outcome.task:
                self._by_task[outcome.task].append(outcome)
        self.lifetime_count += len(ended)
        curriculum = self._settings.curriculum
        if curriculum and self.level + 1 < len(self._by_task):
            newest = list(self._by_task.values())[self.level]
            mean = sum(outcome.total for outcome in newest) / self._size
            self.level += len(newest) == self._size and mean >= curriculum.threshold_at(self.level)

    def metrics(self) -> dict[str, Any]:
        result = Episodes(self._all, self._settings).metrics()
        for name, outcomes in self._by_task.items():
            result["tasks"][name] = Episodes(outcomes, self._settings).means()
        return result | ({"curriculum_level": self.level} if self._settings.curriculum else {})

    def state(self) -> dict[str, Any]:
        return {
            "episodes": [list(outcome) for outcome in self._all],
            "by_task": {name: list(map(list, own)) for name, own in self._by_task.items()},
            "lifetime_count": self.lifetime_count,
            "level": self.level,
        }

    def restore(self, state: dict[str, Any]) -> None:
        saved = [state["episodes"], *(state["by_task"].get(name, []) for name in self._by_task)]
        for own, outcomes in zip((self._all, *self._by_task.values()), saved, strict=True):
            own.clear()
            own.extend(map(Outcome._make, outcomes))
        self.lifetime_count = state["lifetime_count"]
        self.level = min(state["level"], max(len(self._by_task) - 1, 0))
