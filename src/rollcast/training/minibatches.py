"""Which rows of a rollout go together, and their observations on the device."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from rollcast.nn.inputs import SEQUENCES, Graphs, Inputs, Sequences, to_inputs, to_tensor
from rollcast.preprocessing.spaces import Array
from rollcast.training.rollout import Rollout


class Minibatcher:
    """A rollout's real transitions. With `max_seq_len`, they are shuffled as whole sequences."""

    def __init__(self, rollout: Rollout, max_seq_len: int | None, device: torch.device) -> None:
        columns, self._device = rollout.columns, device
        self.places, self._labels = np.flatnonzero(columns["valid"]), None
        """Each row's index in the flattened [time, env] grid."""
        if max_seq_len:
            ended = columns["terminateds"] | columns["truncateds"]
            self.places, self._labels = sequences(columns["valid"], ended, max_seq_len)
        size = columns["valid"].size
        flat = {key: part.reshape(size, *part.shape[2:]) for key, part in rollout.obs.items()}
        self.grid = to_inputs(flat, device)

    def __len__(self) -> int:
        return len(self.places)

    def shuffled(self, rng: np.random.Generator) -> Array:
        if self._labels is None:
            return rng.permutation(len(self))
        return np.argsort(rng.permutation(self._labels[-1] + 1)[self._labels], kind="stable")

    def observations(self, order: Array, sizes: Sequence[int]) -> Iterator[Inputs]:
        """A cut through a sequence leaves two, each starting from its first row's stored state."""
        places, stop = self.places[order], 0
        for size, index in zip(sizes, to_tensor(places, self._device).split(sizes), strict=True):
            rows, stop = slice(stop, stop + size), stop + size
            inputs: Inputs = {
                key: part.select(places[rows])
                if isinstance(part, Graphs)
                else part.index_select(0, index)
                for key, part in self.grid.items()
            }
            if self._labels is not None:
                inputs[SEQUENCES] = Sequences.of(self._labels[order[rows]], self._device)
            yield inputs


def sequences(valid: Array, ended: Array, max_length: int) -> tuple[Array, Array]:
    """The valid places of a [time, env] grid, env by env, and the sequence that each is in.

    A sequence ends with its episode, with the rollout, or after `max_length` steps.
    """
    envs, times = np.nonzero(valid.T)
    begins = np.r_[True, (envs[1:] != envs[:-1]) | ended[times, envs][:-1]]
    steps = np.arange(len(envs)) - np.flatnonzero(begins)[np.cumsum(begins) - 1]
    return times * valid.shape[1] + envs, np.cumsum(steps % max_length == 0) - 1


def minibatch_sizes(rows_per_learner: list[int], wanted: int) -> Array:
    """[learner, minibatch]: all learners take equally many steps, each on a near-equal part."""
    count = min(wanted, *rows_per_learner)
    rows = np.array(rows_per_learner)[:, None]
    return np.asarray(rows // count + (np.arange(count) < rows % count))
