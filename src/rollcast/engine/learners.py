"""The driver's side of its learners. Their weights are equal, so only the first one's are read."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rollcast.collect.rollout import Shard
from rollcast.engine.learner import ByPolicy, Learner
from rollcast.engine.trainer import TrainerSpec, UpdateRequest
from rollcast.engine.worker_group import WorkerGroup
from rollcast.errors import notices
from rollcast.optim.collectives import Collectives
from rollcast.optim.waiting import about_to_wait
from rollcast.preprocessing.spaces import Array
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.storage.segments import Segments


class Learners:
    def __init__(self, group: WorkerGroup[Learner]) -> None:
        self.group = group

    def start(self, weights: ByPolicy) -> None:
        ranks = [Collectives(rank, len(self.group)) for rank in range(len(self.group))]
        self.group.foreach_with(ranks, lambda learner, rank: learner.start(rank, weights))

    def stop(self) -> None:
        self.group.stop(lambda learner: None)

    @property
    def threads(self) -> int:
        """The torch threads of a learner in this process, or else 1."""
        return 1 if self.group.remote else self.group[0].threads

    def keep_threads(self, saved: int) -> None:
        """Go on with the threads that were once chosen, as other ones would round differently."""
        if not self.group.remote:
            self.group[0].threads = saved

    def update(
        self, shards: Sequence[Shard | None], request: UpdateRequest
    ) -> tuple[ByPolicy, ByPolicy]:
        pairs = zip(self.group, shards, strict=True)
        calls = [learner.update(own, request) for learner, own in pairs]
        if self.group.remote:
            about_to_wait()
        return self.group.gather(calls)[0]

    def reconfigure(self, settings: AlgorithmSettings, specs: dict[str, TrainerSpec]) -> None:
        _warn_once_each(self.group.foreach(lambda learner: learner.reconfigure(settings, specs)))

    def load(self, weights: ByPolicy, states: ByPolicy) -> None:
        self.group.foreach(lambda learner: learner.load(weights, states))

    def trainer_states(self) -> ByPolicy:
        return self.group.gather([self.group[0].trainer_states()])[0]

    def state(self) -> dict[str, Any]:
        buffers = self.group.foreach(lambda learner: learner.buffer_states())
        return {"trainers": self.trainer_states(), "buffers": buffers, "threads": self.threads}

    def segments(self, buffers: list[ByPolicy]) -> Segments:
        """Return the segments that `state` listed. They can be read until the next update."""
        owners = {sha256: (rank, policy_id) for rank, policy_id, sha256 in _segments_in(buffers)}

        def read(sha256: str) -> Array:
            rank, policy_id = owners[sha256]
            return self.group.gather([self.group[rank].read_segment(policy_id, sha256)])[0]

        return Segments(owners, read)

    def load_buffers(self, buffers: list[ByPolicy], segments: Mapping[str, Array]) -> None:
        group = self.group
        if len(buffers) != len(group):  # a buffer cannot be shared out among other learners
            buffers = [dict.fromkeys(buffers[0])] * len(group)
        lost = group.foreach_with(buffers, lambda learner, saved: learner.load_buffers(saved))
        _warn_once_each(lost)
        for rank, policy_id, sha256 in _segments_in(buffers):  # one at a time, to spare memory
            if not lost[rank]:
                load: Any = group[rank].load_segment
                group.gather([load(policy_id, sha256, segments[sha256])])


def _segments_in(buffers: list[ByPolicy]) -> Iterator[tuple[int, str, str]]:
    """Yield the learner's rank, the policy id and the checksum of each segment, in order."""
    for rank, by_policy in enumerate(buffers):
        for policy_id, state in by_policy.items():
            for sha256 in (state or {}).get("segments", ()):
                yield rank, policy_id, sha256


def _warn_once_each(notices_by_learner: list[list[str]]) -> None:
    for notice in dict.fromkeys(notice for own in notices_by_learner for notice in own):
        notices.warning("%s", notice)
