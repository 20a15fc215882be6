"""The logged episodes that a policy is judged on, as arrays with a row for each step."""

import dataclasses
import functools
import hashlib

import numpy as np

from rollcast import seeding
from rollcast.data.training_set import TrainingSet
from rollcast.preprocessing.actions import ActionCoding
from rollcast.preprocessing.observations import flattener
from rollcast.preprocessing.spaces import Array, Space

_MOST_STEPS = 100_000
_MOST_NUMBERS = 50_000_000  # in all observations


@dataclasses.dataclass(frozen=True, eq=False)
class Logs:
    """Whole episodes, one after the other. The return is counted over the longest one's steps."""

    observations: Array  # flattened
    actions: Array  # flat, as the env got them
    rewards: Array
    lengths: Array
    terminated: Array
    """For each episode, whether it ended by itself. Otherwise the logs just stop there."""
    observation_space: Space
    coding: ActionCoding
    action_probs: Array | None = None
    is_loose: bool = False

    @classmethod
    def of(cls, data: TrainingSet) -> "Logs":
        """Read episodes whose actions are not scaled, or a sample if there are too many."""
        most = min(_MOST_STEPS, _MOST_NUMBERS // flattener(data.spaces[0]).size)
        shuffled = seeding.generator(0, seeding.Stream.DATA_ORDER).permutation(len(data.lengths))
        lengths = data.lengths[shuffled]
        episodes = np.sort(shuffled[np.cumsum(lengths) - lengths < most])
        batches = (steps for _, steps in data.read_batches(episodes))
        observations, actions, rewards = map(np.concatenate, zip(*batches, strict=True))
        coding = ActionCoding(data.spaces[1], normalize=False)
        lengths, terminated = data.lengths[episodes], data.summary.terminated[episodes]
        # A few episodes that run on far longer than the others do not set the horizon.
        reach = np.where(terminated, lengths.max(), lengths)
        horizon = int(np.quantile(reach, 0.9, method="higher"))
        kept = np.arange(len(rewards)) - (np.cumsum(lengths) - lengths).repeat(lengths) < horizon
        action_probs = data.action_probs(episodes)
        return cls(
            observations[kept],
            coding.decode(actions.reshape(len(actions), -1))[kept].astype(np.float64),
            rewards[kept],
            lengths.clip(max=horizon),
            terminated & (lengths <= horizon),
            data.spaces[0],
            coding,
            None if action_probs is None else action_probs[kept],
            data.summary.is_loose,
        )

    def __len__(self) -> int:
        return len(self.rewards)

    @functools.cached_property
    def horizon(self) -> int:
        return int(self.lengths.max())

    @functools.cached_property
    def starts(self) -> Array:
        """Each episode's first row."""
        return np.asarray(np.cumsum(self.lengths) - self.lengths)

    @functools.cached_property
    def episode(self) -> Array:
        """Each row's episode."""
        return np.arange(len(self.lengths)).repeat(self.lengths)

    @functools.cached_property
    def t(self) -> Array:
        """Each row's step within its episode."""
        return np.asarray(np.arange(len(self)) - self.starts[self.episode])

    @functools.cached_property
    def goes_on(self) -> Array:
        """Whether the next row holds the same episode's next step."""
        return np.asarray(self.t < self.lengths[self.episode] - 1)

    @functools.cached_property
    def terminates(self) -> Array:
        """Whether a row ends its episode early. An ending at the horizon may be a time limit."""
        return np.asarray(
            ~self.goes_on & self.terminated[self.episode] & (self.t < self.horizon - 1)
        )

    @functools.cached_property
    def has_outcome(self) -> Array:
        """Whether the logs show what followed a row: a next step, or a termination."""
        return np.asarray(self.goes_on | self.terminates)

    @functools.cached_property
    def reward_range(self) -> tuple[float, float]:
        """The least and the most that a step can earn. After a termination, it earns 0."""
        possible = [self.rewards.min(), self.rewards.max(), *[0] * bool(self.terminates.any())]
        return float(min(possible)), float(max(possible))

    def by_episode(self, values: Array) -> Array:
        """Sum a value of each row over each episode."""
        return np.add.reduceat(values.astype(np.float64), self.starts)

    def has_episodes_of(self, other: "Logs") -> bool:
        """Whether returns on both can be compared, whatever their observations and actions."""
        names = ("rewards", "lengths", "terminates")
        return all(np.array_equal(getattr(self, name), getattr(other, name)) for name in names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Logs) and self._sha256 == other._sha256

    def __hash__(self) -> int:
        return hash(self._sha256)

    @functools.cached_property
    def _sha256(self) -> bytes:
        described = (self.observation_space, self.coding.space, self.is_loose)
        digest = hashlib.sha256(repr(described).encode())
        for part in self.observations, self.actions, self.rewards, self.t, self.terminates:
            digest.update(part.tobytes())
        digest.update(b"" if self.action_probs is None else self.action_probs.tobytes())
        return digest.digest()
