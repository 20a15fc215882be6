"""Loads one learner's share of a dataset into a segmentation buffer, and draws batches from it."""

import dataclasses
import hashlib
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollcast import seeding
from rollcast.algorithms.dt import segmentation_buffer
from rollcast.algorithms.dt.network import DTSpec
from rollcast.algorithms.dt.segmentation_buffer import SegmentationBuffer, Segments
from rollcast.algorithms.dt.settings import DTSettings
from rollcast.data.dataset import Dataset, check_learner_data
from rollcast.data.training_set import TrainingSet, training_sets
from rollcast.errors import InputError
from rollcast.preprocessing.spaces import Array
from rollcast.settings import references
from rollcast.training.collectives import Collectives
from rollcast.training.trainer import TrainerContext

HELD_OUT_SEGMENTS = 1024
_NAME = "`before_learn_on_batch`"


class EpisodeLoader:
    """If the share does not fit the buffer, it streams through in a new order on each pass."""

    def __init__(self, data: TrainingSet, context: TrainerContext) -> None:
        settings, collectives = context.settings, context.collectives
        self._data, self._context, self._rank = data, context, collectives.rank
        self._share = data.share(collectives.rank, collectives.size)
        self._streams = len(self._share) > (settings.replay_buffer_config.capacity or math.inf)
        own_segments = len(range(collectives.rank, settings.segments_per_update, collectives.size))
        self._batch_steps = own_segments * settings.model.max_seq_len
        self._hook = BatchHook(settings, context.config) if settings.before_learn_on_batch else None
        self._order: tuple[tuple[int, int], Array] | None = None
        self.has_held_out = len(data.held_out) > 0
        self.held_out = held_out_segments(data, settings.model.max_seq_len, collectives)
        self._clear()

    @classmethod
    def open(cls, spec: DTSpec, context: TrainerContext, sha256: dict[str, str]) -> "EpisodeLoader":
        settings, name = context.settings, context.policy_id
        dataset = Dataset.open(settings.input_config, quietly=True)
        check_learner_data(sha256, dataset.sha256, settings, context.collectives.rank)
        own = dataclasses.replace(dataset, policies={name: dataset.policies[name]})
        spaces = {name: (spec.observation_space, spec.action_space)}
        return cls(training_sets(own, settings, spaces, quietly=True)[name], context)

    def next_batch(self, seed: int, rng: np.random.Generator) -> Segments:
        """Return this learner's part of the next update's segments."""
        self._buffer.rng = rng
        self._refill(self._batch_steps, seed)
        batch = self._buffer.sample(self._batch_steps)
        return self._hook(batch, self._context.policy_id) if self._hook else batch

    def _clear(self) -> None:
        settings = self._context.settings
        options = settings.replay_buffer_config
        self._buffer = SegmentationBuffer(
            options.capacity, settings.model.max_seq_len, settings.horizon, options.sampling
        )
        self._resident: dict[int, int] = {}  # slot -> episode
        self._held: set[int] = set()
        self._cursor = 0  # episodes read, over all passes
        self._credit = 0  # steps that may be read before the next update

    def _refill(self, steps: int, seed: int) -> None:
        """Fill the buffer if it is not full. A stream then reads about `steps` more."""
        if not self._streams:
            if not self._resident:
                self._buffer.reserve(int(self._data.lengths[self._share].sum()))
                for episode in self._share.tolist():
                    self._add(episode)
            return
        while len(self._buffer) != self._buffer.capacity:
            self._read_next(seed)
        self._credit += steps
        while self._credit > 0:
            self._credit -= self._read_next(seed)

    def state(self) -> dict[str, Any] | None:
        """None if the buffer holds the whole share, which needs no saving."""
        if not self._streams:
            return None
        resident = np.array(list(self._resident.values()), np.int64)
        position = {"cursor": self._cursor, "credit": self._credit}
        return {"stream": self._identity(), **position, "resident": resident}

    def restore(self, state: dict[str, Any] | None) -> bool:
        """Go on from `state`. Returns false if the stream has to start again instead."""
        self._clear()
        if not self._streams or state is None or state["stream"] != self._identity():
            return not self._streams
        for episode in state["resident"].tolist():
            self._add(episode)
        self._cursor, self._credit = state["cursor"], state["credit"]
        return True

    def _identity(self) -> str:
        digest = hashlib.sha256(np.append(self._share, self._buffer.capacity or 0).tobytes())
        return digest.hexdigest()[:16]

    def _read_next(self, seed: int) -> int:
        passes, position = divmod(self._cursor, len(self._share))
        if self._order is None or self._order[0] != (seed, passes):
            rng = seeding.generator(seed, seeding.Stream.DATA_ORDER, self._rank, passes)
            self._order = ((seed, passes), rng.permutation(self._share))
        episode = int(self._order[1][position])
        self._cursor += 1
        if episode not in self._held:
            self._add(episode)
        return int(self._data.lengths[episode])

    def _add(self, episode: int) -> None:
        slot = self._buffer.add_episode(*self._data.read(episode))
        self._held.discard(self._resident.get(slot, -1))
        self._held.add(episode)
        self._resident[slot] = episode


def held_out_segments(data: TrainingSet, size: int, collectives: Collectives) -> Segments | None:
    """This learner's part of a fixed sample, which is the same for every seed and every trial."""
    lengths = data.lengths[data.held_out]
    total = int(lengths.sum())
    rng = seeding.generator(0, seeding.Stream.HELD_OUT, 1)
    steps = np.sort(rng.choice(total, min(total, HELD_OUT_SEGMENTS), replace=False))
    steps = steps[collectives.rank :: collectives.size]
    owners = np.cumsum(lengths).searchsorted(steps, "right")
    ends, parts = steps - (np.cumsum(lengths) - lengths)[owners], []
    for owner in np.unique(owners):
        obs, actions, rewards = data.read(int(data.held_out[owner]))
        episode = {"obs": obs, "actions": actions}
        episode["returns_to_go"] = segmentation_buffer.returns_to_go(rewards)
        own = ends[owners == owner]
        parts.append(
            segmentation_buffer.gather(episode, own * 0, np.full_like(own, len(rewards)), own, size)
        )
    return (
        {key: np.concatenate([part[key] for part in parts]) for key in parts[0]} if parts else None
    )


class BatchHook:
    """Called as RLlib called it, `hook(batch, workers, config)`, with as many as it needs.

    There are no workers, so that one is None. A hook that names `policy_id` gets it too.
    """

    def __init__(self, settings: DTSettings, config: Any = None) -> None:
        hook = settings.before_learn_on_batch
        if isinstance(hook, str):
            if not references.split(hook)[0]:
                raise InputError(f"{_NAME} should be like `my_hook.py:function`, not `{hook}`.")
            hook = references.load(hook, settings.python_path)
        if not callable(hook):
            raise InputError(f"{_NAME} should name a function, not {hook!r}.")
        self._hook: Callable[..., Any] = hook
        signature = inspect.signature(hook)
        self._takes_id = "policy_id" in signature.parameters
        wants_config = list(signature.parameters)[2:3] == ["config"]
        for count in (2,) if wants_config else range(3):
            self._others = (None, config)[:count]
            try:
                signature.bind(None, *self._others, **self._named(""))
                return
            except TypeError:
                continue
        raise InputError(f"{_NAME} should take a batch, but it takes {signature}.")

    def _named(self, policy_id: str) -> dict[str, str]:
        return {"policy_id": policy_id} if self._takes_id else {}

    def __call__(self, batch: Segments, policy_id: str) -> Segments:
        before = {name: (column.shape[1:], column.dtype) for name, column in batch.items()}
        result = self._hook(batch, *self._others, **self._named(policy_id))
        if not isinstance(result, Mapping) or not result.keys() >= before.keys():
            raise InputError(f"{_NAME} should return a batch with {', '.join(before)}.")
        changed = {name: np.array(result[name], dtype) for name, (_, dtype) in before.items()}
        count = changed["t"].shape[:1]
        for name, (shape, _) in before.items():
            if changed[name].shape != (*count, *shape) or not changed[name].size:
                raise InputError(
                    f"{_NAME} returned `{name}` of shape {changed[name].shape}. It should be "
                    f"(segments, {', '.join(map(str, shape))}), with at least one segment."
                )
        return changed
