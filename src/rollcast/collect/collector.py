"""Step a vector env with a policy, and write what happens into columns."""

import functools
import itertools
import math
import time
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollcast import seeding
from rollcast.arrays import to_numpy
from rollcast.collect import rewards as shaping
from rollcast.collect.acting import HostActing, acting_for
from rollcast.collect.episodes import episode_results, running, running_returns
from rollcast.collect.rollout import ENV_REWARDS, RAW_REWARDS, UNDER_WAY, Rollout
from rollcast.collect.stats import PolicyStats, RolloutStats
from rollcast.envs.batched_vector import BatchedEnvs
from rollcast.envs.outcomes import EpisodeResult
from rollcast.envs.replayable import MAX_REPLAY_STEPS
from rollcast.envs.vector import Endings, VectorEnv
from rollcast.errors import InputError, NonFiniteError
from rollcast.policy.actor import Actor
from rollcast.preprocessing.features import RAW_VECTOR, VECTOR, Features, concat_features
from rollcast.preprocessing.memory import reset_finished
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import DEFAULT_POLICY
from rollcast.settings.sampling import SamplingSettings

_SO_FAR = ("return", "length", "discounted_return", "reward")  # for each env's unfinished episode


class Steps(NamedTuple):
    """A rollout as the envs gave it. The fields are those of `Rollout`, before any normalising."""

    obs: Features
    tail_obs: Features
    actions: Array
    rewards: Array
    terminated: Array
    truncated: Array
    valid: Array
    endings: Sequence[Endings] = ()
    infos: Sequence[Any] = ()


class Collector:
    def __init__(
        self, envs: VectorEnv, actor: Actor, settings: SamplingSettings, name: str, index: int
    ) -> None:
        self.envs, self.actor, self._acting = envs, actor, acting_for(actor)
        self.settings, self._name, self._index = settings, name, index

    def start(self, seed: int, iteration: int, level: int = 0) -> None:
        """Begin new episodes, seeded differently for each `iteration`."""
        stream = (seed, seeding.Stream.ENV, self._index, iteration)
        count = self.envs.num_envs
        self.follow_level(level)
        self._observations = self.envs.start(functools.partial(seeding.generator, *stream))
        self._acting.state = self.actor.memory.initial_state(count)
        self._so_far = {name: np.zeros(count) for name in _SO_FAR}

    def follow_level(self, level: int) -> None:
        """Choose the tasks of new episodes as the curriculum does at this level."""
        if self.settings.tasks:
            self.envs.set_task_probabilities(self.settings.task_probabilities(level))

    def act_on_host(self, actor: Actor) -> HostActing:
        """Go on with this actor, and keep observations and its state in NumPy arrays."""
        state, acting = self._acting.state, HostActing(actor)
        self.actor, self._acting, acting.state = actor, acting, state
        return acting

    def collect(self, *arguments: Any, **options: Any) -> tuple[Rollout, RolloutStats]:
        """Run `collecting` with this collector's own actor."""
        steps, act = self.collecting(*arguments, **options), self._acting.act
        asked = next(steps)
        while True:
            chosen = act(*asked)
            try:
                asked = steps.send(chosen)
            except StopIteration as finished:
                return finished.value  # type: ignore[no-any-return]

    def collecting(
        self,
        steps: int,
        rng: np.random.Generator,
        at_random: bool = False,
        keeps_raw: bool = False,
        whole_episodes: bool = False,
        explores: bool = True,
        deadline: float = math.inf,
    ) -> Generator[tuple[Any, ...], Array, tuple[Rollout, RolloutStats]]:
        """Take `steps` in each env. With `whole_episodes`, each goes on to its episode's end.

        At each step, it yields the arguments of `Acting.act`, and is sent the envs' actions.
        """
        acting, head, envs, settings = self._acting, self.actor.head, self.envs, self.settings
        shape = (steps, envs.num_envs)
        noise = head.noise(rng, shape)
        rewards: Array = np.empty(shape)
        terminated, truncated, valid = np.empty((3, *shape), bool)
        endings: list[Endings] = []
        infos: list[Any] = []

        acting.begin(steps, settings)
        reward, has_state = self._so_far["reward"], bool(self.actor.memory.layout)
        active = np.ones(envs.num_envs, bool)
        for t in range(steps + MAX_REPLAY_STEPS):
            if t == len(noise):  # twice the room, for episodes that go on
                noise = np.concatenate([noise, head.noise(rng, (t, envs.num_envs))])
                rewards, terminated, truncated, valid = (
                    np.concatenate([each, each]) for each in (rewards, terminated, truncated, valid)
                )
            self._require_finite("observation", self._observations[VECTOR])
            chosen = yield self._observations, reward, noise[t] if explores else None, at_random
            step = envs.step(chosen) if t < steps else envs.step_only(chosen, active)
            self._observations, rewards[t], terminated[t], truncated[t], valid[t], ended, info = (
                step
            )
            reward = rewards[t]
            infos.append(info)
            if ended:
                endings.append(ended)
            if has_state:
                self._require_finite("reward", np.where(valid[t], reward, 0))
                acting.after_step(terminated[t] | truncated[t], valid[t])
            if t + 1 >= steps or time.monotonic() > deadline:
                active = active & ~(terminated[t] | truncated[t])
                if not (whole_episodes and active.any()):
                    break
        else:
            raise endless_episode(self._name)
        steps = len(infos)
        rewards, terminated, truncated, valid = (
            each[:steps] for each in (rewards, terminated, truncated, valid)
        )

        is_over = terminated | truncated
        finals = concat_features([each.observations for each in endings]) if endings else None
        if finals:
            self._require_finite("observation", finals[VECTOR], is_over.nonzero()[1])
        self._require_finite("observation", self._observations[VECTOR])
        rewards[~valid] = 0
        self._require_finite("reward", rewards.T)
        raw, tail_obs = acting.finish(self._observations, rewards, is_over, finals)
        flags = (terminated, truncated, valid)
        taken = Steps(raw, tail_obs, np.array(acting.actions), rewards, *flags, endings, infos)
        return self._summarize(taken, keeps_raw)

    def take_over(self, taken: Steps, keeps_raw: bool) -> tuple[Rollout, RolloutStats]:
        """Return the rollout of steps that its envs took `side_by_side` with others."""
        assert isinstance(self.envs, BatchedEnvs)
        self._observations = {VECTOR: self.envs.observations}
        self._require_finite("observation", taken.obs[VECTOR].swapaxes(0, 1))
        self._require_finite("observation", self._observations[VECTOR])
        self._require_finite("reward", taken.rewards.T)
        return self._summarize(taken, keeps_raw)

    def _summarize(self, taken: Steps, keeps_raw: bool) -> tuple[Rollout, RolloutStats]:
        acting, head, envs, settings = self._acting, self.actor.head, self.envs, self.settings
        raw, tail_obs, actions, rewards, terminated, truncated, valid, endings, infos = taken
        steps, is_over = len(rewards), terminated | truncated
        self._so_far["reward"] = rewards[-1].copy()
        shaped = shaping.scale_and_clip(rewards, settings.reward_scale, settings.reward_clipping)
        columns = {
            "actions": actions,
            "rewards": shaped.astype(np.float32),
            "terminateds": terminated,
            "truncateds": truncated,
            "valid": valid,
            "tail": _tail(is_over),
        }
        if envs.info_columns:
            for name, values in zip(envs.info_columns, np.array(infos, np.float32).T, strict=True):
                self._require_finite(f"`info[{name!r}]`", values)
                columns[name] = values.T.copy()
        if settings.sample_while_learning:
            columns["action_logp"] = acting.log_probs().reshape(valid.shape)
        if keeps_raw:
            columns["env_actions"] = np.array([head.to_env(each) for each in actions])
            columns[RAW_REWARDS], columns[ENV_REWARDS] = columns["rewards"], rewards
            columns[UNDER_WAY] = np.tile(self._so_far["length"] > 0, (steps, 1))
            raw[RAW_VECTOR], tail_obs[RAW_VECTOR] = raw[VECTOR], tail_obs[VECTOR]
        observations = RunningMeanStd.empty()
        if settings.normalize_observations:
            observations = RunningMeanStd.of(to_numpy(raw[VECTOR])[valid])
        own = PolicyStats(envs.num_envs, observations, self._return_stats(shaped, is_over, valid))
        episodes = self._finished_episodes(rewards, is_over, valid, endings)
        stats = RolloutStats(
            int(valid.sum()),
            episodes,
            {DEFAULT_POLICY: own},
            earlier_episodes=int(is_over.sum()) - len(episodes),
        )
        return Rollout(acting.normalize(raw), columns, acting.normalize(tail_obs)), stats

    def snapshot(self) -> dict[str, Any]:
        so_far = {name: values.copy() for name, values in self._so_far.items()}
        envs, state = self.envs.snapshot(), self._acting.state
        return {"kind": self.envs.kind, "envs": envs, "so_far": so_far, "state": state}

    def restore(
        self, snapshot: dict[str, Any] | None, seed: int, iteration: int, level: int = 0
    ) -> int:
        """Go on with the saved episodes. Returns how many had to be restarted instead."""
        self.start(seed, iteration, level)
        if snapshot is None or snapshot["kind"] != self.envs.kind or snapshot["envs"] is None:
            return self.envs.num_envs
        self._observations, continued = self.envs.restore(snapshot["envs"])
        self._so_far = {name: np.where(continued, v, 0.0) for name, v in snapshot["so_far"].items()}
        self._acting.state = reset_finished(snapshot["state"], ~continued)
        return int((~continued).sum())

    def _require_finite(self, what: str, rows: Array, envs: Array | None = None) -> None:
        """`envs` has each row's env, if that is not the row's index."""
        if math.isfinite(np.vdot(rows, rows)) or np.isfinite(rows).all():  # the first is faster
            return
        row = np.argwhere(~np.isfinite(rows))[0, 0]
        where = f"env {row if envs is None else envs[row]}"
        where += f" of runner {self._index}" if self._index else ""
        raise NonFiniteError(f"The env `{self._name}` gave a NaN or infinite {what} ({where}).")

    def _finished_episodes(
        self, rewards: Array, ended: Array, valid: Array, endings: Sequence[Endings]
    ) -> list[tuple[int, EpisodeResult]]:
        """Return those that are recent enough to be reported. With tasks, any of them may be."""
        so_far, settings = self._so_far, self.settings
        returns, so_far["return"] = running(rewards, ended, so_far["return"])
        lengths, so_far["length"] = running(valid.astype(float), ended, so_far["length"])
        latest = slice(0 if settings.tasks else -settings.metrics_num_episodes_for_smoothing, None)
        tasks = [*itertools.chain.from_iterable([each.tasks for each in endings])]
        infos = [*itertools.chain.from_iterable([each.infos for each in endings])]
        rows = tuple(index[latest] for index in ended.nonzero())
        return episode_results(rows[0], returns[rows], lengths[rows], tasks[latest], infos[latest])

    def _return_stats(self, rewards: Array, ended: Array, valid: Array) -> RunningMeanStd:
        if not self.settings.normalize_rewards:
            return RunningMeanStd.empty()
        returns, self._so_far["discounted_return"] = running_returns(
            rewards, ended, self._so_far["discounted_return"], self.settings.gamma
        )
        return RunningMeanStd.of(returns[valid])


def endless_episode(env_name: str) -> InputError:
    return InputError(
        f"An episode of `{env_name}` has not ended in {MAX_REPLAY_STEPS:,} steps, and "
        "`batch_mode: complete_episodes` waits for it. Set `max_episode_steps`."
    )


def _tail(ended: Array) -> Array:
    """Return a rollout's `tail` column, for the `tail_obs` of `Acting.finish`."""
    tail = np.full(ended.shape, -1)
    tail[ended] = np.arange(ended.sum())
    goes_on = ~ended[-1]
    tail[-1, goes_on] = ended.sum() + np.arange(goes_on.sum())
    return tail
