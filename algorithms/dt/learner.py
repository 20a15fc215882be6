"""The learner. It reads its own share of the dataset, so no batch crosses between processes."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from rollcast import seeding
from rollcast.algorithms.base import ray_private, rendezvous
from rollcast.algorithms.base.learner import RollcastLearner
from rollcast.algorithms.dt.batch_hook import BatchHook
from rollcast.algorithms.dt.episode_loader import EpisodeLoader, held_out_segments
from rollcast.algorithms.dt.segmentation_buffer import MultiAgentSegmentationBuffer, Segments
from rollcast.algorithms.dt.settings import DTSettings
from rollcast.algorithms.dt.trainer import DTTrainer, learning_rate
from rollcast.data.dataset import Dataset, check_learner_data
from rollcast.data.training_set import training_sets
from rollcast.nn.weights import Weights, read_weights, write_weights
from rollcast.training.collectives import Collectives
from rollcast.training.optimizer_step import TOTAL_LOSS

ByPolicy = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class IterationRequest:
    """The counters before the iteration."""

    seed: int
    iteration: int
    updates: int
    segments: int


class DTLearner(RollcastLearner[DTSettings]):
    def start(
        self,
        collectives: Collectives,
        address: rendezvous.Address | None,
        weights: ByPolicy,
        sha256: ByPolicy,
    ) -> None:
        settings, device = self._settings, self._join(collectives, address)
        dataset = Dataset.open(settings.input_config, quietly=True)
        check_learner_data(sha256, dataset.sha256, settings, collectives.rank)
        specs = self._spec.rl_module_specs
        known = {name: (spec.observation_space, spec.action_space) for name, spec in specs.items()}
        self._data = training_sets(dataset, settings, known, quietly=True)
        self._held_out = {
            name: held_out_segments(data, settings.model.max_seq_len, collectives)
            for name, data in self._data.items()
        }
        modules = self._spec.build()
        ray_private.mark_built(self, modules, device)
        self.updaters = {
            name: DTTrainer(modules[name].to(device).network, settings, collectives)
            for name in self._data
        }
        self._hook = BatchHook(settings, self.config) if settings.before_learn_on_batch else None
        self.restore_feeds(None)
        self.load(weights)

    def update(self, request: IterationRequest) -> tuple[ByPolicy, ByPolicy | None]:  # type: ignore[override]
        """Return the metrics and, from the first learner only, the new weights."""
        rank, metrics = self._collectives.rank, {}
        rng = seeding.generator(request.seed, seeding.Stream.LEARNER, rank, request.iteration)
        with self._learning(seeding.draw_seed(rng)), contextlib.ExitStack() as undoing:
            for name, updater in self.updaters.items():
                undoing.enter_context(updater.optimizer.all_or_nothing())
                self.buffer.buffer_of(name).rng = rng
                metrics[name] = updater.update(self._batches(name, request))
                if len(self._data[name].held_out):
                    metrics[name]["held_out_loss"] = updater.held_out_loss(self._held_out[name])
        weights = {name: read_weights(updater.network) for name, updater in self.updaters.items()}
        return metrics, None if rank else weights

    def _batches(self, name: str, request: IterationRequest) -> Iterator[tuple[Segments, float]]:
        settings, total = self._settings, self._settings.segments_per_update
        steps = (
            len(range(self._collectives.rank, total, self._collectives.size))
            * settings.model.max_seq_len
        )
        for done in range(settings.iteration_length):
            self._feeds[name].supply(steps, request.seed)
            batch = self.buffer.buffer_of(name).sample(steps)
            lr = learning_rate(settings, request.updates + done, request.segments + done * total)
            yield self._hook(batch, name) if self._hook else batch, lr

    def compute_loss_for_module(self, *, module_id: str, batch: Any, **_: Any) -> torch.Tensor:
        return self.updaters[module_id].terms(batch)[TOTAL_LOSS]

    def optimizer_states(self) -> ByPolicy:
        return {name: updater.optimizer.state() for name, updater in self.updaters.items()}

    def load(self, weights: dict[str, Weights], optimizers: ByPolicy | None = None) -> None:
        for name, updater in self.updaters.items():
            write_weights(updater.network, weights[name])
            if optimizers:
                updater.optimizer.load_state(optimizers[name])

    def feed_states(self) -> ByPolicy:
        return {name: feed.state() for name, feed in self._feeds.items()}

    def restore_feeds(self, states: ByPolicy | None) -> bool:
        """Returns whether every stream goes on where it was."""
        settings, options = self._settings, self._settings.replay_buffer_config
        assert settings.horizon, "settings are resolved before they are used"
        self.buffer = MultiAgentSegmentationBuffer(
            options.capacity, settings.model.max_seq_len, settings.horizon, options.sampling
        )
        self._feeds = {
            name: EpisodeLoader(data, self.buffer.buffer_of(name), self._collectives)
            for name, data in self._data.items()
        }
        went_on = [feed.restore((states or {}).get(name)) for name, feed in self._feeds.items()]
        return all(went_on)
