"""What every learner does: take a device, meet the others, and learn reproducibly."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, Generic

import ray
import torch
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from rollcast.algorithms.base import rendezvous
from rollcast.algorithms.base.config import RollcastConfig, SettingsT
from rollcast.algorithms.base.workers import WorkerGroup
from rollcast.errors import notices
from rollcast.nn import runtime
from rollcast.training.collectives import Collectives


class RollcastLearner(TorchLearner, Generic[SettingsT]):
    def __init__(self, *, config: RollcastConfig[SettingsT], module_spec: Any) -> None:
        super().__init__(config=config.unseeded(), module_spec=module_spec)
        self.config, self._settings, self._spec = config, config.settings(), module_spec
        self._meeting: rendezvous.Rendezvous | None = None
        self._collectives = Collectives()

    def node_id(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def open_meeting(self, one_node: bool) -> rendezvous.Address:
        self._meeting = rendezvous.Rendezvous(one_node)
        return self._meeting.address

    def _join(self, collectives: Collectives, address: rendezvous.Address | None) -> torch.device:
        device = runtime.choose_device(self._settings.num_gpus_per_learner, "num_gpus_per_learner")
        self._collectives = collectives
        if address:
            rendezvous.join(address, self._meeting, collectives.rank, collectives.size, device)
        return device

    @contextlib.contextmanager
    def _learning(self, seed: int) -> Iterator[None]:
        threads, exact = self._settings.num_cpus_per_learner, self._settings.deterministic_cuda
        with (
            runtime.reproducible(seed, math.ceil(threads), self.device),
            runtime.deterministic_kernels() if exact else contextlib.nullcontext(),
            torch.enable_grad(),
        ):
            yield

    def shutdown(self) -> None:
        if self._meeting:
            self._meeting.close()


def start_together(learners: WorkerGroup, *arguments: Any) -> None:
    """Call each one's `start` with its peers, where they meet, and `arguments`."""
    size, address = len(learners), None
    if size > 1:
        one_node = len(set(learners.call("node_id"))) == 1
        (address,) = learners.call("open_meeting", one_node, only_first=True)
    learners.map("start", [(Collectives(rank, size), address, *arguments) for rank in range(size)])


def load_memories(learners: WorkerGroup, memories: list[Any]) -> None:
    """Give each learner its saved buffer of a dynamics model's steps."""
    if len(memories) != len(learners):
        memories = [None] * len(learners)
    if not all(learners.map("load_memory", [(memory,) for memory in memories])):
        notices.warning(
            "The dynamics model's buffer starts empty, since the learners or the envs have changed."
        )
