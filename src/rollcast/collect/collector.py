"""Step a vector env with a policy, and write what happens into columns."""

import dataclasses
import functools
import math
import time
from typing import Any

import numpy as np

from rollcast import seeding
from rollcast.collect import rewards as shaping
from rollcast.collect.rollout import ENV_REWARDS, RAW_REWARDS, UNDER_WAY, Rollout
from rollcast.envs.outcomes import EpisodeResult
from rollcast.envs.replayable import MAX_REPLAY_STEPS, EpisodeEnd
from rollcast.envs.vector import Endings, VectorEnv
from rollcast.errors import InputError, NonFiniteError
from rollcast.policy.actor import Actor
from rollcast.preprocessing.features import (
    RAW_VECTOR,
    VECTOR,
    Features,
    concat_features,
    index_features,
    stack_features,
)
from rollcast.preprocessing.memory import State, reset_finished
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import DEFAULT_POLICY
from rollcast.settings.sampling import SamplingSettings

_SO_FAR = ("return", "length", "discounted_return", "reward")  # for each env's unfinished episode


@dataclasses.dataclass(frozen=True)
class PolicyStats:
    columns: int  # of its rollout
    observations: RunningMeanStd
    returns: RunningMeanStd
    states: RunningMeanStd | None = None  # those that a central critic saw


@dataclasses.dataclass(frozen=True)
class RolloutStats:
    """The statistics of a rollout, for the driver. The rollout itself goes to a learner."""

    env_steps: int
    episodes: list[tuple[int, EpisodeResult]]  # each with the step that ended it
    policies: dict[str, PolicyStats]  # those that have a rollout


class Collector:
    def __init__(
        self, envs: VectorEnv, actor: Actor, settings: SamplingSettings, name: str, index: int
    ) -> None:
        self.envs, self.actor = envs, actor
        self.settings, self._name, self._index = settings, name, index

    def start(self, seed: int, iteration: int, level: int = 0) -> None:
        """Begin new episodes, seeded differently for each `iteration`."""
        stream = (seed, seeding.Stream.ENV, self._index, iteration)
        count = self.envs.num_envs
        self.follow_level(level)
        self._observations = self.envs.start(functools.partial(seeding.generator, *stream))
        self._state = self.actor.memory.initial_state(count)
        self._so_far = {name: np.zeros(count) for name in _SO_FAR}

    def follow_level(self, level: int) -> None:
        """Choose the tasks of new episodes as the curriculum does at this level."""
        if self.settings.tasks:
            self.envs.set_task_probabilities(self.settings.task_probabilities(level))

    def collect(
        self,
        steps: int,
        rng: np.random.Generator,
        at_random: bool = False,
        keeps_raw: bool = False,
        whole_episodes: bool = False,
        explores: bool = True,
        deadline: float = math.inf,
    ) -> tuple[Rollout, RolloutStats]:
        """Take `steps` in each env. With `whole_episodes`, each goes on to its episode's end."""
        actor, head, memory, envs = self.actor, self.actor.head, self.actor.memory, self.envs
        shape = (steps, envs.num_envs)
        noise = head.noise(rng, shape)
        rewards: Array = np.empty(shape)
        terminated, truncated, valid = np.empty((3, *shape), bool)
        seen: list[Features] = []
        actions: list[Array] = []
        outputs: list[Array] = []
        endings: list[EpisodeEnd] = []
        last_states: list[State] = []
        infos: list[Any] = []

        reward = self._so_far["reward"]
        active = np.ones(envs.num_envs, bool)
        for t in range(steps + MAX_REPLAY_STEPS):
            if t == len(noise):  # twice the room, for episodes that go on
                noise = np.concatenate([noise, head.noise(rng, (t, envs.num_envs))])
                rewards, terminated, truncated, valid = (
                    np.concatenate([each, each]) for each in (rewards, terminated, truncated, valid)
                )
            self._require_finite("observation", self._observations[VECTOR])
            env_actions, state, inputs, output, chosen = actor.step(
                self._observations, self._state, reward, noise[t] if explores else None, at_random
            )
            seen.append(inputs)
            actions.append(chosen)
            outputs.append(output)
            step = envs.step(env_actions) if t < steps else envs.step_only(env_actions, active)
            self._observations, rewards[t], terminated[t], truncated[t], valid[t] = step[:5]
            reward, ended = rewards[t], step.endings
            infos.append(step.info)
            if isinstance(ended, Endings):
                ended = [
                    EpisodeEnd(index_features(ended.observations, i), *own)
                    for i, own in enumerate(
                        zip(ended.tasks, ended.infos, strict=True)
                        if ended.tasks
                        else [(None, {})] * len(ended.observations[VECTOR])
                    )
                ]
            endings += ended or ()
            if state:
                if ended:
                    last_states.append(index_features(state, terminated[t] | truncated[t]))
                self._require_finite("reward", np.where(valid[t], reward, 0))
                self._state = reset_finished(state, terminated[t] | truncated[t] | ~valid[t])
            if t + 1 >= steps or time.monotonic() > deadline:
                active = active & ~(terminated[t] | truncated[t])
                if not (whole_episodes and active.any()):
                    break
        else:
            raise endless_episode(self._name)
        steps = len(seen)
        rewards, terminated, truncated, valid = (
            each[:steps] for each in (rewards, terminated, truncated, valid)
        )
        inputs = memory.add_to_inputs(self._observations, self._state, reward)

        is_over = terminated | truncated
        finals = []
        if endings:
            last = stack_features([ending.observation for ending in endings])
            state = concat_features(last_states) if last_states else {}
            finals = [memory.add_to_inputs(last, state, rewards[is_over])]
        tail, tail_obs = _tails(is_over, finals, inputs)
        largest = abs(tail_obs[VECTOR]).max(1, initial=0)
        self._require_finite("observation", np.where(tail >= 0, largest[tail], 0).T)
        rewards[~valid] = 0
        self._require_finite("reward", rewards.T)
        self._so_far["reward"] = rewards[-1].copy()

        settings, raw = self.settings, stack_features(seen)
        shaped = shaping.scale_and_clip(rewards, settings.reward_scale, settings.reward_clipping)
        columns = {
            "actions": np.array(actions),
            "rewards": shaped.astype(np.float32),
            "terminateds": terminated,
            "truncateds": truncated,
            "valid": valid,
            "tail": tail,
        }
        if envs.info_columns:
            for name, values in zip(envs.info_columns, np.array(infos, np.float32).T, strict=True):
                self._require_finite(f"`info[{name!r}]`", values)
                columns[name] = values.T.copy()
        if settings.sample_while_learning:
            log_probs = actor.log_probs(np.concatenate(outputs), np.concatenate(actions))
            columns["action_logp"] = log_probs.reshape(valid.shape)
        if keeps_raw:
            columns["env_actions"] = np.array([head.to_env(each) for each in actions])
            columns[RAW_REWARDS], columns[ENV_REWARDS] = columns["rewards"], rewards
            columns[UNDER_WAY] = np.tile(self._so_far["length"] > 0, (steps, 1))
            raw[RAW_VECTOR], tail_obs[RAW_VECTOR] = raw[VECTOR], tail_obs[VECTOR]
        own = PolicyStats(
            columns=envs.num_envs,
            observations=RunningMeanStd.of(raw[VECTOR][valid & settings.normalize_observations]),
            returns=self._return_stats(shaped, is_over, valid),
        )
        episodes = self._finished_episodes(rewards, is_over, valid, endings)
        stats = RolloutStats(int(valid.sum()), episodes, {DEFAULT_POLICY: own})
        return Rollout(actor.normalize(raw), columns, actor.normalize(tail_obs)), stats

    def snapshot(self) -> dict[str, Any]:
        so_far = {name: values.copy() for name, values in self._so_far.items()}
        envs = self.envs.snapshot()
        return {"kind": self.envs.kind, "envs": envs, "so_far": so_far, "state": self._state}

    def restore(
        self, snapshot: dict[str, Any] | None, seed: int, iteration: int, level: int = 0
    ) -> int:
        """Go on with the saved episodes. Returns how many had to be restarted instead."""
        self.start(seed, iteration, level)
        if snapshot is None or snapshot["kind"] != self.envs.kind or snapshot["envs"] is None:
            return self.envs.num_envs
        self._observations, continued = self.envs.restore(snapshot["envs"])
        self._so_far = {name: np.where(continued, v, 0.0) for name, v in snapshot["so_far"].items()}
        self._state = reset_finished(snapshot["state"], ~continued)
        return int((~continued).sum())

    def _require_finite(self, what: str, by_env: Array) -> None:
        if not np.isfinite(by_env).all():
            env = int(np.argwhere(~np.isfinite(by_env))[0, 0])
            where = f"env {env}" + (f" of runner {self._index}" if self._index else "")
            raise NonFiniteError(f"The env `{self._name}` gave a NaN or infinite {what} ({where}).")

    def _finished_episodes(
        self, rewards: Array, ended: Array, valid: Array, endings: list[EpisodeEnd]
    ) -> list[tuple[int, EpisodeResult]]:
        returns, lengths = self._so_far["return"], self._so_far["length"]
        starts = [0] * self.envs.num_envs
        episodes = []
        for (t, env), ending in zip(np.argwhere(ended).tolist(), endings, strict=True):
            rows = slice(starts[env], t + 1)
            length = int(lengths[env]) + np.count_nonzero(valid[rows, env])
            total = float(returns[env] + rewards[rows, env].sum())
            episodes.append((t, EpisodeResult(total, int(length), ending.task, ending.info)))
            returns[env], lengths[env], starts[env] = 0.0, 0.0, t + 1
        unfinished = np.arange(len(rewards))[:, None] >= starts
        returns += (rewards * unfinished).sum(0)
        lengths += (valid & unfinished).sum(0)
        return episodes

    def _return_stats(self, rewards: Array, ended: Array, valid: Array) -> RunningMeanStd:
        if not self.settings.normalize_rewards:
            return RunningMeanStd.empty()
        returns, self._so_far["discounted_return"] = shaping.running_returns(
            rewards, ended, self._so_far["discounted_return"], self.settings.gamma
        )
        return RunningMeanStd.of(returns[valid])


def endless_episode(env_name: str) -> InputError:
    return InputError(
        f"An episode of `{env_name}` has not ended in {MAX_REPLAY_STEPS:,} steps, and "
        "`batch_mode: complete_episodes` waits for it. Set `max_episode_steps`."
    )


def _tails(ended: Array, finals: list[Features], last: Features) -> tuple[Array, Features]:
    """Return a rollout's `tail` column and its `tail_obs`. See `Rollout`."""
    tail = np.full(ended.shape, -1)
    tail[ended] = np.arange(ended.sum())
    running = ~ended[-1]
    tail[-1, running] = ended.sum() + np.arange(running.sum())
    return tail, concat_features([*finals, index_features(last, running)])
