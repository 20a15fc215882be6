"""Fills a replay buffer with the episodes of a dataset."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast.collect import rewards
from rollcast.data.dataset import Dataset, check_learner_data
from rollcast.data.episodes import Steps
from rollcast.data.training_set import TrainingSet, require_episodes
from rollcast.errors import InputError, notices
from rollcast.optim.collectives import Collectives
from rollcast.preprocessing.features import MASK, index_features
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import PolicySpec
from rollcast.replay.backend import HOST, Backend
from rollcast.replay.buffer import ReplayBuffer
from rollcast.replay.layout import Layout

_HELD_OUT_STEPS = 10_000  # whole episodes are used until there are this many


def refuse_info_columns(names: Sequence[str]) -> None:
    if names:
        raise InputError(
            f"The objective has the `info_columns` {names!r}, and a dataset holds no `info`. "
            "Learn from the env alone."
        )


@dataclasses.dataclass(frozen=True)
class DataSource:
    """Tells a learner in any process which of a dataset's steps to load, and how to read them."""

    policy_id: str
    sha256: str
    time_limit: int | None
    """The env's. An episode of this length that is only marked as done counts as cut off."""
    needs_next_obs: bool
    """Whether to leave out a cut-off episode's last step if the observation after it is unknown."""

    def open(self, settings: Any, spec: PolicySpec, rank: int) -> "DataReplay":
        dataset = Dataset.open(settings.input_config, quietly=True)
        found = dataset.sha256_with_endings.get(self.policy_id)
        check_learner_data(self.sha256, found, settings, rank)
        return DataReplay(self, dataset, settings, spec, quietly=True)


class DataReplay:
    def __init__(
        self, source: DataSource, dataset: Dataset, settings: Any, spec: PolicySpec, quietly: bool
    ) -> None:
        self.source, self._spec, self._settings = source, spec, settings
        self._layout, self._reader = Layout.of(spec), ObservationReader(spec)
        notify: Any = (lambda _: None) if quietly else notices.warning
        spaces, episodes = (
            (spec.observation_space, spec.action_space),
            dataset.policies[source.policy_id],
        )
        self._data = TrainingSet(episodes, settings, spaces, notify, spec.normalize_actions)
        summary = episodes.summary
        if spec.frame_stack > 1:
            require_episodes(summary, "`frame_stack`", "Stack the frames in the data")
        if summary.is_loose and settings.n_step != 1:
            notify(
                "`n_step` stops where the data has no next step, which for these loose transitions "
                f"is after {summary.lengths.mean():.1f} steps on average."
            )
        is_cut = summary.terminated & summary.mixes_endings & (summary.lengths == source.time_limit)
        if is_cut.any() and source.needs_next_obs:
            notify(
                f"{is_cut.sum():,} episodes are done after {source.time_limit:,} steps, the env's "
                "time limit, so they count as cut off and not as terminated."
            )
        self._terminated = summary.terminated & ~is_cut
        is_whole = self._terminated | summary.has_final_observation | (not source.needs_next_obs)
        self._steps = summary.lengths - ~is_whole
        if not all(self._steps[shard].any() for shard in self._shards()):
            raise InputError(
                "The data has no step to learn values from: its episodes have one step each, and "
                "neither terminate nor have a `next_obs`."
            )
        if self._reader.masks and spec.action_mask_source != "observation":
            notify("The data holds no action masks, so in its steps every action counts as legal.")

    @property
    def buffer_bytes(self) -> int:
        """The memory that the learner with the most steps needs."""
        rows = max(int((self._steps[shard] + 1).sum()) for shard in self._shards())
        return ReplayBuffer.bytes_for(self._layout, rows)

    def training_buffer(self, collectives: Collectives, backend: Backend) -> ReplayBuffer:
        buffer = self._buffer_of(self._data.shard(collectives.rank, collectives.size), backend)
        if (is_constant := self._data.constant_actions).any():
            buffer.constant_actions = backend.take(is_constant)
        return buffer

    def held_out_buffer(self) -> ReplayBuffer | None:
        episodes = self._data.held_out
        before = np.cumsum(self._steps[episodes]) - self._steps[episodes]
        has_steps = self._steps[episodes].any()
        return self._buffer_of(episodes[before < _HELD_OUT_STEPS]) if has_steps else None

    def observation_stats(self) -> RunningMeanStd:
        mean, deviation = (
            np.tile(self._reader.vector_of(each[None])[0], self._spec.frame_stack).astype(float)
            for each in self._data.observations.mean_and_deviation()
        )
        return RunningMeanStd(int(self._data.lengths.sum()), mean, deviation**2)

    def return_stats(self, settings: Any) -> RunningMeanStd:
        """Return the statistics that an env runner would have gathered over these steps."""
        from scipy.signal import lfilter  # it is slow to import

        stats, episodes, summary = RunningMeanStd.empty(), self._data.trained_on, self._data.summary
        # Loose transitions stand in for each other. Alone, each would have only its own reward.
        ends = summary.is_ended[episodes] | (not summary.is_loose)
        stops = np.cumsum(summary.lengths[episodes])[ends]
        for own in np.split(self._data.rewards(episodes), stops):
            shaped = rewards.scale_and_clip(own, settings.reward_scale, settings.reward_clipping)
            stats += RunningMeanStd.of(lfilter([1], [1, -settings.gamma], shaped))
        return stats

    def _shards(self) -> list[Array]:
        learners = max(self._settings.num_learners, 1)
        return [self._data.shard(rank, learners) for rank in range(learners)]

    def _buffer_of(self, episodes: Array, backend: Backend = HOST) -> ReplayBuffer:
        episodes = episodes[self._steps[episodes] > 0]
        rows = int((self._steps[episodes] + 1).sum())
        buffer = ReplayBuffer(self._layout, rows, backend=backend)
        for batch, steps in self._data.read_batches(episodes):
            buffer.append(self._rows_of(batch, steps))
        return buffer

    def _rows_of(self, episodes: Array, steps: Steps) -> dict[str, Any]:
        """Return the buffer's columns. Each episode has one more row than it has steps."""
        lengths = self._data.lengths[episodes]
        stops = np.cumsum(lengths)
        finals = steps.observations[stops - 1]
        if (is_known := self._data.summary.has_final_observation[episodes]).any():
            finals[is_known] = self._data.final_observations(episodes[is_known])
        frames = self._reader.read_flat_with_masks(np.insert(steps.observations, stops, finals, 0))
        owners = episodes.repeat(lengths + 1)
        t = np.insert(
            np.arange(stops[-1]) + 1 - (stops - lengths).repeat(lengths), stops - lengths, 0
        )
        if masks := self._reader.masks:
            acts = t < self._data.lengths[owners]
            is_legal = masks.allows_encoded(frames[MASK][acts], steps.actions)
            if not is_legal.all():
                row = np.flatnonzero(acts)[is_legal.argmin()]
                raise InputError(
                    f"Episode {owners[row] + 1} of the data takes an action at step {t[row] + 1} "
                    "that its mask forbids. To ignore the masks, set `action_mask_source` to none."
                )
        columns = frames | {
            "action": np.insert(steps.actions, stops - lengths, 0, axis=0),
            "reward": np.insert(steps.rewards, stops - lengths, 0),
            "terminated": self._terminated[owners] & (t == self._steps[owners]),
            "is_step": t > 0,
            "back": t > 0,
        }
        return index_features(columns, t <= self._steps[owners])
