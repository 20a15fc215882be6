"""Step a vector env with a policy, and write what happens into columns."""

import dataclasses
import functools
from typing import Any

import numpy as np

from rollcast import seeding
from rollcast.envs.vector import VectorEnv
from rollcast.errors import NonFiniteError
from rollcast.learning import rewards as shaping
from rollcast.learning.rollout import Rollout
from rollcast.policy.actor import Actor
from rollcast.policy.moments import Moments
from rollcast.policy.spaces import Array
from rollcast.settings.on_policy import OnPolicySettings


@dataclasses.dataclass(frozen=True)
class Report:
    """What the driver needs to know of a rollout. The rollout itself goes to a learner."""

    env_steps: int
    episodes: list[tuple[int, float, int]]  # the step that ended it, its return, its length
    observations: Moments
    returns: Moments


class Collector:
    def __init__(
        self, envs: VectorEnv, actor: Actor, settings: OnPolicySettings, name: str, index: int
    ) -> None:
        self.envs, self.actor = envs, actor
        self._settings, self._name, self._index = settings, name, index

    def start(self, seed: int, iteration: int) -> None:
        """Begin new episodes, on streams that no start at another iteration has used."""
        stream = (seed, seeding.Stream.ENV, self._index, iteration)
        self._observations = self.envs.start(functools.partial(seeding.generator, *stream))
        self._so_far = {
            name: np.zeros(self.envs.num_envs) for name in ("return", "length", "discounted_return")
        }

    def collect(
        self, steps: int, rng: np.random.Generator, at_random: bool = False
    ) -> tuple[Rollout, Report]:
        actor, head, envs = self.actor, self.actor.head, self.envs
        shape = (steps, envs.num_envs)
        noise = head.noise(rng, shape)
        indifferent = np.zeros((envs.num_envs, head.linear.out_features), np.float32)
        raw = np.empty((*shape, actor.flatten.size), np.float32)
        rewards = np.empty(shape)
        terminated, truncated, valid = np.empty((3, *shape), bool)
        actions: list[Array] = []
        finals: list[Array] = []

        observations = self._observations
        for t in range(steps):
            self._require_finite("observation", observations)
            raw[t] = observations
            outputs = indifferent if at_random else actor.outputs(actor.normalize(observations))
            actions.append(head.sample(outputs, noise[t]))
            step = envs.step(head.to_env(actions[-1]))
            observations, rewards[t], terminated[t], truncated[t], valid[t], ended_with = step
            finals.extend(ended_with)
        self._observations = observations

        ended = terminated | truncated
        tail, tail_obs = _tails(ended, finals, observations)
        self._require_finite("observation", np.where(tail >= 0, abs(tail_obs).max(1)[tail], 0).T)
        rewards[~valid] = 0
        self._require_finite("reward", rewards.T)

        settings = self._settings
        shaped = shaping.scale_and_clip(rewards, settings.reward_scale, settings.clip_rewards)
        columns = {
            "obs": actor.normalize(raw),
            "actions": np.array(actions),
            "rewards": shaped.astype(np.float32),
            "terminateds": terminated,
            "truncateds": truncated,
            "valid": valid,
            "tail": tail,
        }
        report = Report(
            env_steps=int(valid.sum()),
            episodes=self._finished_episodes(rewards, ended, valid),
            observations=Moments.of(raw[valid] if settings.normalize_observations else raw[0, :0]),
            returns=self._return_moments(shaped, ended, valid),
        )
        return Rollout(columns, actor.normalize(tail_obs)), report

    def snapshot(self) -> dict[str, Any]:
        so_far = {name: values.copy() for name, values in self._so_far.items()}
        return {"kind": self.envs.kind, "envs": self.envs.snapshot(), "so_far": so_far}

    def restore(self, snapshot: dict[str, Any] | None, seed: int, iteration: int) -> int:
        """Go on with the saved episodes. Returns how many had to be restarted instead."""
        self.start(seed, iteration)
        if snapshot is None or snapshot["kind"] != self.envs.kind or snapshot["envs"] is None:
            return self.envs.num_envs
        self._observations, continued = self.envs.restore(snapshot["envs"])
        self._so_far = {name: np.where(continued, v, 0.0) for name, v in snapshot["so_far"].items()}
        return int((~continued).sum())

    def _require_finite(self, what: str, by_env: Array) -> None:
        if not np.isfinite(by_env).all():
            env = int(np.argwhere(~np.isfinite(by_env))[0, 0])
            where = f"env {env}" + (f" of runner {self._index}" if self._index else "")
            raise NonFiniteError(f"The env `{self._name}` gave a NaN or infinite {what} ({where}).")

    def _finished_episodes(
        self, rewards: Array, ended: Array, valid: Array
    ) -> list[tuple[int, float, int]]:
        returns, lengths = self._so_far["return"], self._so_far["length"]
        starts = [0] * self.envs.num_envs
        episodes = []
        for t, env in np.argwhere(ended).tolist():
            rows = slice(starts[env], t + 1)
            length = int(lengths[env]) + np.count_nonzero(valid[rows, env])
            episodes.append((t, float(returns[env] + rewards[rows, env].sum()), int(length)))
            returns[env], lengths[env], starts[env] = 0.0, 0.0, t + 1
        unfinished = np.arange(len(rewards))[:, None] >= starts
        returns += (rewards * unfinished).sum(0)
        lengths += (valid & unfinished).sum(0)
        return episodes

    def _return_moments(self, rewards: Array, ended: Array, valid: Array) -> Moments:
        if not self._settings.normalize_rewards:
            return Moments.empty()
        returns, self._so_far["discounted_return"] = shaping.running_returns(
            rewards, ended, self._so_far["discounted_return"], self._settings.gamma
        )
        return Moments.of(returns[valid])


def _tails(ended: Array, finals: list[Array], last: Array) -> tuple[Array, Array]:
    """See `Rollout.tail_obs`."""
    tail = np.full(ended.shape, -1)
    tail[ended] = np.arange(len(finals))
    running = ~ended[-1]
    tail[-1, running] = len(finals) + np.arange(running.sum())
    return tail, np.array([*finals, *last[running]])
