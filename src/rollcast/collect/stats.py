"""What the driver learns of a rollout. The rollout itself goes to a learner."""

import dataclasses

from rollcast.envs.outcomes import EpisodeResult
from rollcast.preprocessing.running_mean_std import RunningMeanStd


@dataclasses.dataclass(frozen=True)
class PolicyStats:
    columns: int  # of its rollout
    observations: RunningMeanStd
    returns: RunningMeanStd
    states: RunningMeanStd | None = None  # those that a central critic saw


@dataclasses.dataclass(frozen=True)
class RolloutStats:
    env_steps: int
    episodes: list[tuple[int, EpisodeResult]]
    """Each with the step that ended it. Those too early for the reported window may be left out."""
    policies: dict[str, PolicyStats]  # those that have a rollout
    earlier_episodes: int = dataclasses.field(default=0, kw_only=True)  # how many were left out
