"""A learner, which runs a `Trainer` for each policy on its share of a batch."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rollcast import seeding
from rollcast.collect import rewards
from rollcast.collect.rollout import Rollout, Shard
from rollcast.engine import memory
from rollcast.engine.trainer import Trainer, TrainerContext, TrainerSpec, UpdateRequest
from rollcast.nn import runtime
from rollcast.nn.weights import Weights, read_weights
from rollcast.optim.collectives import Collectives
from rollcast.optim.waiting import about_to_wait
from rollcast.preprocessing.spaces import Array
from rollcast.settings.algorithm import AlgorithmSettings

ByPolicy = dict[str, Any]
_MOST_THREADS = 8  # of torch, unless the settings ask for more


class Learner:
    """Holds a map from policy id to trainer. With a single agent, that map has one entry."""

    config: Any = None  # RLlib's `AlgorithmConfig`, if there is one, for the users' hooks

    def __init__(
        self, settings: AlgorithmSettings, specs: dict[str, TrainerSpec], free_cores: int = 1
    ) -> None:
        self._settings, self._specs, self._free_cores = settings, specs, free_cores
        self.trainers: dict[str, Trainer] = {}

    def choose_device(self) -> torch.device:
        return runtime.learner_device(self._settings)

    def start(self, collectives: Collectives, weights: ByPolicy) -> None:
        """Build the trainers. In `__init__`, Ray would report an error as the actor's death."""
        settings, self._device, self._collectives = (
            self._settings,
            self.choose_device(),
            collectives,
        )
        memory.check_buffers_fit(self._specs.values())
        rng = seeding.generator(settings.run_seed, seeding.Stream.LEARNER_GLOBALS, collectives.rank)
        self._globals = seeding.GlobalGenerators(rng)
        self._build_trainers()
        self.threads = math.ceil(settings.num_cpus_per_learner)
        gains = any(trainer.gains_from_threads() for trainer in self.trainers.values())
        if gains and self._device == runtime.CPU:
            self.threads = max(self.threads, min(self._free_cores, _MOST_THREADS))
        # The same seed can give other first weights on another kind of CPU.
        self.load(weights, {})

    def reconfigure(self, settings: AlgorithmSettings, specs: dict[str, TrainerSpec]) -> list[str]:
        """Use new settings. Return a warning for each buffer that could not be kept."""
        weights, states, earlier = self.weights(), self.trainer_states(), dict(self.trainers)
        self._settings, self._specs = settings, specs
        self._build_trainers()
        self.load(weights, states)
        lost = (self.trainers[name].take_buffer(trainer) for name, trainer in earlier.items())
        return [notice for notice in lost if notice]

    def _build_trainers(self) -> None:
        with self._globals.active():
            networks = {name: spec.build_network() for name, spec in self._specs.items()}
            for name, spec in self._specs.items():
                context = TrainerContext(name, self._settings, self._collectives, self.config)
                self.trainers[name] = spec.build_trainer(networks[name].to(self._device), context)

    def update(self, shard: Shard | None, request: UpdateRequest) -> tuple[ByPolicy, ByPolicy]:
        """Return the metrics and, from the first learner only, the new weights.

        There is no `shard` without env runners.
        """
        rollouts = _fetch(shard or {})
        for policy_id in rollouts.keys() & request.normalizers.keys():
            if returns := request.normalizers[policy_id].returns:
                columns = rollouts[policy_id].columns
                columns["rewards"] = rewards.normalize(columns["rewards"], returns)
        rank = self._collectives.rank
        batch = request.iteration * self._settings.batches_per_iteration + request.batch
        rng, seed = self.streams(request.seed, batch)
        metrics: ByPolicy = {}
        with self.reproducibly(seed), self._all_policies_or_none():
            for policy_id, trainer in self.trainers.items():
                result: dict[str, Any] = {"num_updates": 0}  # if none of its agents has acted
                if shard is None or policy_id in rollouts:
                    result = trainer.update(rollouts.get(policy_id), request, rng)
                # A nested dict, such as an auxiliary model's metrics, moves up beside the policy's.
                metrics |= {k: v for k, v in result.items() if isinstance(v, dict)}
                metrics[policy_id] = {k: v for k, v in result.items() if not isinstance(v, dict)}
        if self._device.type == "cuda":
            about_to_wait()  # unless a trainer has had to wait already
        if request.lends_weights:
            return metrics, {name: own.network.state_dict() for name, own in self.trainers.items()}
        return metrics, {} if rank else self.weights()

    def streams(self, run_seed: int, batch: int) -> tuple[np.random.Generator, int]:
        """Return the generator of that batch's update, and torch's seed for it."""
        rng = seeding.generator(run_seed, seeding.Stream.LEARNER, self._collectives.rank, batch)
        return rng, seeding.draw_seed(rng)

    @contextlib.contextmanager
    def reproducibly(self, seed: int) -> Iterator[None]:
        with (
            runtime.reproducible(seed, self.threads, self._device),
            runtime.deterministic_kernels(self._settings.deterministic_cuda, self._device),
            self._globals.active(),
            torch.enable_grad(),
        ):
            yield

    @contextlib.contextmanager
    def _all_policies_or_none(self) -> Iterator[None]:
        """If a trainer fails, roll back those that updated before it. It rolls itself back."""
        earlier = list(self.trainers.values())[:-1]
        saved = [(read_weights(trainer.network), trainer.state()) for trainer in earlier]
        try:
            yield
        except BaseException:
            for trainer, (weights, state) in zip(earlier, saved, strict=True):
                trainer.load(weights, state)
            raise

    def weights(self) -> dict[str, Weights]:
        return {name: read_weights(trainer.network) for name, trainer in self.trainers.items()}

    def trainer_states(self) -> ByPolicy:
        return {name: trainer.state() for name, trainer in self.trainers.items()}

    def buffer_states(self) -> ByPolicy:
        states = {name: trainer.buffer_state() for name, trainer in self.trainers.items()}
        return {name: state for name, state in states.items() if state is not None}

    def load(self, weights: ByPolicy, states: ByPolicy) -> None:
        for name, trainer in self.trainers.items():
            trainer.load(weights[name], states.get(name))

    def load_buffers(self, states: ByPolicy) -> list[str]:
        lost = (self.trainers[name].load_buffer(state) for name, state in states.items())
        return [notice for notice in lost if notice]

    def read_segment(self, policy_id: str, sha256: str) -> Array:
        return self.trainers[policy_id].read_segment(sha256)

    def load_segment(self, policy_id: str, sha256: str, content: Array) -> None:
        self.trainers[policy_id].load_segment(sha256, content)


def _fetch(shard: Shard) -> dict[str, Rollout]:
    fetched = functools.cache(lambda fetch: fetch())  # a runner's rollouts may serve many policies
    return {
        policy_id: Rollout.side_by_side(
            [fetched(fetch)[policy_id].envs(start, stop) for fetch, start, stop in parts]
        )
        for policy_id, parts in shard.items()
    }
