"""What a runner keeps for one policy: its agents' memory, and the batch that it learns from."""

from typing import Any, NamedTuple

import numpy as np
import torch

from rollcast.collect import rewards as shaping
from rollcast.collect.episodes import running_returns
from rollcast.collect.multi_agent.trajectories import Event, Trajectories
from rollcast.collect.rollout import Rollout
from rollcast.collect.stats import PolicyStats
from rollcast.envs.multi_agent.adapters import AgentId
from rollcast.envs.recipe import EnvRecipe
from rollcast.errors import NonFiniteError
from rollcast.nn.inputs import to_inputs, to_tensor
from rollcast.policy.actor import Actor
from rollcast.preprocessing.features import (
    GLOBAL,
    VECTOR,
    Features,
    index_features,
    stack_features,
)
from rollcast.preprocessing.memory import reset_finished
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array
from rollcast.settings.sampling import SamplingSettings


class Observed(NamedTuple):
    """An observation that one agent has got."""

    env: int
    agent: AgentId
    pair: int  # the number of the (env, agent) pair
    features: Features
    earned: float  # since its last action
    info: list[float] | None  # the `info_columns` of that action, if it took one
    state: Features
    event: Event = Event.ACTED


class PolicyBatch:
    def __init__(self, actor: Actor, num_pairs: int, recipe: EnvRecipe) -> None:
        self._actor, self._env_name, self._info_columns = actor, recipe.name, recipe.info_columns
        self._memory = actor.memory.initial_state(num_pairs)
        self._discounted = np.zeros(num_pairs)
        self._trajectories = Trajectories()

    def act(
        self, actor: Actor, seen: list[Observed], noise: Array | None, at_random: bool, learns: bool
    ) -> Array:
        """Return the env's actions. `actor` is the policy's own, or that of a snapshot."""
        pairs, features, earned = self._stacked(seen)
        step = actor.step(features, index_features(self._memory, pairs), earned, noise, at_random)
        for name, part in step.state.items():
            self._memory[name][pairs] = part
        if learns:
            inputs = self._with_state(step.inputs, seen)
            self._trajectories.add(
                pairs, Event.ACTED, earned, inputs, step.actions, self._info(seen)
            )
        return step.env_actions

    def observe(self, seen: list[Observed], learns: bool) -> None:
        """Note observations that nobody acts on: an agent's last, or the batch's last."""
        pairs, features, earned = self._stacked(seen)
        events = [each.event for each in seen]
        if learns:
            memory = index_features(self._memory, pairs)
            inputs = self._actor.memory.add_to_inputs(features, memory, earned)
            inputs = self._with_state(inputs, seen)
            self._trajectories.add(pairs, events, earned, inputs, info=self._info(seen))
        for part in self._memory.values():
            part[pairs[np.not_equal(events, Event.BATCH_ENDED)]] = 0

    def finish(
        self, settings: SamplingSettings, state_stats: RunningMeanStd | None
    ) -> tuple[Rollout, PolicyStats] | None:
        """Return the batch with its rewards shaped and its observations normalised."""
        if not (
            finished := self._trajectories.finish(self._log_probs, settings.sample_while_learning)
        ):
            return None
        (raw, pairs), normalizes = finished, settings.normalize_observations
        columns, valid = raw.columns, raw.columns["valid"]
        shaped = shaping.scale_and_clip(
            columns["rewards"], settings.reward_scale, settings.reward_clipping
        )
        returns = RunningMeanStd.empty()
        if settings.normalize_rewards:
            ended = columns["terminateds"] | columns["truncateds"]
            running, _ = running_returns(shaped, ended, self._discounted[pairs], settings.gamma)
            last = (valid.sum(0) - 1, np.arange(len(pairs)))
            self._discounted[pairs] = running[last] * ~ended[last]
            returns = RunningMeanStd.of(running[valid])
        state = raw.obs.get(GLOBAL + VECTOR)
        stats = PolicyStats(
            columns=len(pairs),
            observations=RunningMeanStd.of(raw.obs[VECTOR][valid & normalizes]),
            returns=returns,
            states=None if state is None else RunningMeanStd.of(state[valid & normalizes]),
        )
        obs, tail_obs = (self._normalized(each, state_stats) for each in (raw.obs, raw.tail_obs))
        return Rollout(obs, columns | {"rewards": shaped.astype(np.float32)}, tail_obs), stats

    def state(self) -> dict[str, Any]:
        return {
            "memory": {name: part.copy() for name, part in self._memory.items()},
            "discounted_returns": self._discounted.copy(),
            "waiting": self._trajectories.state(),
        }

    def restore(self, state: dict[str, Any], goes_on: Array, learns: bool) -> None:
        """`goes_on` says for each pair whether its episode does."""
        self._memory = reset_finished(state["memory"], ~goes_on)
        self._discounted = state["discounted_returns"] * goes_on
        waiting = state["waiting"] if learns else None
        has_state = waiting and GLOBAL + VECTOR in waiting["inputs"]
        fits = has_state == bool(self._actor.spec.global_state)
        self._trajectories.restore(waiting if fits else None, goes_on)

    def _stacked(self, seen: list[Observed]) -> tuple[Array, Features, Array]:
        features = stack_features([each.features for each in seen])
        self._require_finite(features[VECTOR], seen, "observation")
        pairs, earned = np.array([e.pair for e in seen]), np.array([e.earned for e in seen])
        return pairs, features, earned

    def _info(self, seen: list[Observed]) -> dict[str, Array]:
        columns = {}
        for index, name in enumerate(self._info_columns):
            columns[name] = np.array([e.info[index] if e.info else 0 for e in seen], np.float32)
            self._require_finite(columns[name][:, None], seen, f"`info[{name!r}]`")
        return columns

    def _with_state(self, inputs: Features, seen: list[Observed]) -> Features:
        if not self._actor.spec.global_state:
            return inputs
        states = stack_features([each.state for each in seen])
        self._require_finite(states[GLOBAL + VECTOR], seen, "state")
        return inputs | states

    def _require_finite(self, rows: Array, seen: list[Observed], what: str) -> None:
        if not np.isfinite(rows).all():
            first = seen[np.isfinite(rows).all(1).argmin()]
            raise NonFiniteError(
                f"The env `{self._env_name}` gave a NaN or infinite {what} (agent "
                f"`{first.agent}` of env {first.env})."
            )

    def _normalized(self, inputs: Features, state_stats: RunningMeanStd | None) -> Features:
        inputs, spec = self._actor.normalize(inputs), self._actor.spec
        if state_stats is None or not spec.normalize_observations:
            return inputs
        standardized = (inputs[GLOBAL + VECTOR] - state_stats.mean) / state_stats.deviation
        limit = spec.observation_clip or np.inf
        return inputs | {GLOBAL + VECTOR: standardized.clip(-limit, limit).astype(np.float32)}

    @torch.no_grad()
    def _log_probs(self, inputs: Features, actions: Array) -> Array:
        network = self._actor.network
        device = network.device
        distribution = network.distribution(to_inputs(self._actor.normalize(inputs), device))
        return distribution.log_prob(to_tensor(actions, device)).numpy(force=True)
