"""The driver's side of sampling with several agents: step counts, and the pool of self-play."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from rollcast.collect.multi_agent.collector import MultiAgentStats
from rollcast.collect.multi_agent.self_play import OpponentPool, Snapshot
from rollcast.collect.multi_agent.spec import MultiAgentSpec
from rollcast.collect.sampling import RecentEpisodes, SampleRequest, Sampling
from rollcast.collect.stats import RolloutStats
from rollcast.envs.recipe import EnvRecipe
from rollcast.policy.actor import Actor
from rollcast.preprocessing.features import VECTOR
from rollcast.preprocessing.running_mean_std import RunningMeanStd

_COUNTS = ("num_agent_steps_sampled", "num_module_steps_sampled")  # RLlib's keys


@dataclasses.dataclass(frozen=True)
class MultiAgentRequest(SampleRequest):
    state_stats: dict[str, RunningMeanStd]
    pool: list[Snapshot]
    opponent_probabilities: list[float]


class MultiAgentSampling(Sampling):
    settings: Any
    spec: MultiAgentSpec
    recent: RecentEpisodes

    def __init__(
        self, settings: Any, recipe: EnvRecipe, spec: MultiAgentSpec, actors: dict[str, Actor]
    ) -> None:
        super().__init__(settings, recipe, actors, RecentEpisodes(settings))
        self.spec = spec
        self.state_stats = {
            name: RunningMeanStd.empty(tuple(own.global_state[VECTOR]))
            for name, own in spec.networks.items()
            if own.global_state
        }
        window = settings.metrics_num_episodes_for_smoothing
        self.pool = OpponentPool(settings.self_play, window) if settings.self_play else None
        self._steps = {key: collections.Counter[str]() for key in _COUNTS}
        self._steps_reported = {key: collections.Counter[str]() for key in _COUNTS}

    @property
    def trained(self) -> list[str]:
        return self.spec.trained

    def settings_of(self, policy_id: str) -> Any:
        return self.settings.of_policy(policy_id)

    def request(self, seed: int, iteration: int, is_warm_up: bool) -> MultiAgentRequest:
        pool = self.pool
        if pool and not pool.snapshots:  # only now, as `init_from` comes after the start
            self._take_snapshot(pool)
        return MultiAgentRequest(
            **vars(super().request(seed, iteration, is_warm_up)),
            state_stats=dict(self.state_stats),
            pool=list(pool.snapshots) if pool else [],
            opponent_probabilities=pool.probabilities() if pool else [],
        )

    def add(self, stats: Sequence[RolloutStats]) -> None:
        super().add(stats)
        for each in stats:
            assert isinstance(each, MultiAgentStats)
            for name, own in each.policies.items():
                if own.states:
                    self.state_stats[name] += own.states
            for names, count in each.agent_steps.items():
                for key, name in zip(_COUNTS, names, strict=True):
                    self._steps[key][name] += count
            if self.pool:
                self.pool.add_matches(each.matches)

    def after_update(self) -> dict[str, Any]:
        """Take a snapshot if one is due, and return the metrics of self-play."""
        if not self.pool:
            return {}
        self.pool.iterations += 1
        if self.pool.is_snapshot_due:
            self._take_snapshot(self.pool)
        return self.pool.metrics()

    def metrics(self) -> dict[str, Any]:
        result = super().metrics()
        for key, lifetime in self._steps.items():
            before, self._steps_reported[key] = self._steps_reported[key], lifetime.copy()
            result[key] = {name: count - before[name] for name, count in lifetime.items()}
            result[f"{key}_lifetime"] = dict(lifetime)
        return result

    def state(self) -> dict[str, Any]:
        steps = {key: dict(counts) for key, counts in self._steps.items()}
        pool = {"self_play": self.pool.state()} if self.pool else {}
        return super().state() | {"agent_steps": steps, **pool}

    def restore(self, state: dict[str, Any], keeps_counts: bool = False) -> None:
        super().restore(state, keeps_counts)
        if not keeps_counts:
            self._steps = {key: collections.Counter(state["agent_steps"][key]) for key in _COUNTS}
            self._steps_reported = {key: counts.copy() for key, counts in self._steps.items()}
        if self.pool and "self_play" in state:
            self.pool.restore(state["self_play"])

    def _take_snapshot(self, pool: OpponentPool) -> None:
        pool.add_snapshot({name: self.actors[name].weights() for name in self.trained})
