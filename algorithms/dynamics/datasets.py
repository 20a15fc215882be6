"""A dataset as a dynamics model reads it."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast import seeding
from rollcast.algorithms.dynamics import steps
from rollcast.algorithms.dynamics.network import DynamicsNetwork
from rollcast.algorithms.dynamics.settings import ForwardDynamicsSettings
from rollcast.algorithms.dynamics.steps import Steps
from rollcast.data.dataset import Dataset
from rollcast.data.training_set import Spaces, TrainingSet, choose_spaces
from rollcast.errors import InputError, notices
from rollcast.preprocessing.features import joined, picked
from rollcast.training.collectives import Collectives


def open_data(
    settings: ForwardDynamicsSettings, known: Spaces | None, quietly: bool = False
) -> tuple[TrainingSet, str]:
    """The episodes, fitted to the `known` spaces or to their own, and their checksum."""
    dataset = Dataset.open(settings.input_config, quietly)
    names, name = list(dataset.policies), settings.policy_id
    if name not in names and (name is not None or len(names) > 1):
        raise InputError(f"`policy_id` should be one of the data's: {', '.join(names)}.")
    episodes = dataset.policies[name := name or names[0]]
    own = Dataset({name: episodes}, dataset.formats, dataset.files)
    observations, actions = choose_spaces(own, settings, known)[name]
    are_stated = known or settings.action_space or episodes.summary.spaces
    if isinstance(actions, spaces.Box) and not (are_stated or settings.actions_in_input_normalized):
        actions = spaces.Box(-np.inf, np.inf, actions.shape)  # the data's range is no limit
    tell: Any = (lambda _: None) if quietly else notices.warning
    data = TrainingSet(episodes, settings, (observations, actions), tell, scales_actions=False)
    return data, episodes.summary.sha256


def read_episode(data: TrainingSet, episode: int, network: DynamicsNetwork) -> Steps:
    obs, actions, rewards = data.read(episode)
    coded = actions.reshape(len(obs), -1)
    return steps.of_episode(network.embedding.of_flat(obs), coded, rewards)


class Replay:
    """Plays one learner's episodes again and again as an env would, in a new order on each pass.

    The buffer's hidden states are so never older than the buffer is long.
    """

    def __init__(
        self, data: TrainingSet, network: DynamicsNetwork, collectives: Collectives
    ) -> None:
        self._data, self._network, self._rank = data, network, collectives.rank
        self._share = data.share(collectives.rank, collectives.size)
        self.position = (0, 0)  # episodes finished over all passes, and steps into the next
        self._orders: dict[tuple[int, int], Any] = {}
        self._present: tuple[int, Steps] | None = None

    def take(self, count: int, seed: int) -> Steps:
        parts, (finished, start) = [], self.position
        while count:
            episode = self._episode(finished, seed)
            length = len(episode["obs"]) - 1
            stop = min(start + count, length)
            parts.append(picked(episode, slice(start, stop + (stop == length))))
            count -= stop - start
            finished, start = (finished + 1, 0) if stop == length else (finished, stop)
        self.position = (finished, start)
        return joined(parts)

    def forget(self) -> None:
        """After the encoder's weights have changed."""
        self._present = None

    def _episode(self, finished: int, seed: int) -> Steps:
        passes, place = divmod(finished, len(self._share))
        if (seed, passes) not in self._orders:
            rng = seeding.generator(seed, seeding.Stream.DATA_ORDER, self._rank, passes)
            self._orders = {(seed, passes): rng.permutation(self._share)}
        number = int(self._orders[seed, passes][place])
        if self._present is None or self._present[0] != number:
            self._present = (number, read_episode(self._data, number, self._network))
        return self._present[1]
