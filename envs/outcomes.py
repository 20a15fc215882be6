"""The results of finished episodes, and the metrics that summarise them."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollcast.metrics import AGENT_RETURNS, AGENT_STEPS, POLICY_RETURNS
from rollcast.settings.info_metrics import key_of
from rollcast.settings.sections import EnvironmentSettings


class AgentResult(NamedTuple):
    agent: str
    policy_id: str
    episode_return: float
    steps: int


class EpisodeResult(NamedTuple):
    episode_return: float
    length: int
    task: str | None
    info: dict[str, float]
    agents: Sequence[AgentResult] = ()
    """Each agent's share, if the env has several."""

    @classmethod
    def from_list(cls, saved: Sequence[Any]) -> "EpisodeResult":
        result = cls(*saved)
        return result._replace(agents=[*map(AgentResult._make, result.agents)] or ())


@dataclasses.dataclass(frozen=True)
class EpisodeResults:
    outcomes: Sequence[EpisodeResult]
    settings: EnvironmentSettings

    @property
    def returns(self) -> list[float]:
        return [outcome.episode_return for outcome in self.outcomes]

    @property
    def lengths(self) -> list[int]:
        return [outcome.length for outcome in self.outcomes]

    def metrics(self) -> dict[str, Any]:
        """Return the metrics under RLlib's names. All are NaN until an episode has ended."""
        returns = np.array(self.returns or [math.nan])
        result = {
            **self.means(),
            "episode_return_median": float(np.median(returns)),
            "episode_return_min": float(returns.min()),
            "episode_return_max": float(returns.max()),
            **self.by_agent(),
        }
        if self.settings.tasks:
            names = self.settings.task_names
            result["tasks"] = {name: self.of_task(name).means() for name in names}
        return result

    def by_agent(self) -> dict[str, dict[str, float]]:
        """Return each agent's and each policy's means, over the episodes that it was in.

        As in RLlib, a policy's return in an episode is the sum of its agents'.
        """
        values = collections.defaultdict[tuple[str, str], list[float]](list)
        for outcome in (each for each in self.outcomes if each.agents):
            by_policy = collections.defaultdict[str, float](float)
            for agent, policy_id, total, steps in outcome.agents:
                values[AGENT_RETURNS, agent].append(total)
                values[AGENT_STEPS, agent].append(steps)
                by_policy[policy_id] += total
            for policy_id, total in by_policy.items():
                values[POLICY_RETURNS, policy_id].append(total)
        result: dict[str, dict[str, float]] = {}
        for (key, name), own in values.items():
            result.setdefault(key, {})[name] = _mean(own)
        return result

    def of_task(self, name: str) -> "EpisodeResults":
        return EpisodeResults([each for each in self.outcomes if each.task == name], self.settings)

    def means(self) -> dict[str, Any]:
        result: dict[str, Any] = {
            "episode_return_mean": _mean(self.returns),
            "episode_len_mean": _mean(self.lengths),
        }
        for name, values in self.info().items():
            result.setdefault("info", {})[name] = _mean([v for v in values if v is not None])
        return result

    def info(self) -> dict[str, list[float | None]]:
        """Return each episode's value of each of the `info_metrics`, or None where it has none."""
        return {
            name: [each.info.get(key_of(name, reduction)) for each in self.outcomes]
            for name, reduction in self.settings.info_reductions.items()
        }


def _mean(values: Sequence[float]) -> float:
    return float(np.mean(values)) if values else math.nan
