"""What the tensor collector needs of its envs."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from rollcast.envs.tensor.reader import TensorReader
from rollcast.preprocessing.features import Features


class TensorStep(NamedTuple):
    """Every tensor has a row for each env, and is not written to again."""

    observations: Features
    """To act on next. With a reset in the same step, they are those after it."""
    final: Features
    """What the step led to, before any reset. Only rows whose episode has ended are read."""
    rewards: Tensor  # float32
    terminated: Tensor
    truncated: Tensor
    valid: Tensor
    """False where there was no transition, since the env spent the step on a reset."""
    info: Tensor
    """The values of `info_names`, as float32 [env, name]."""
    has_info: Tensor
    """Which of those values the env gave in this step."""


class TensorEnvs(abc.ABC):
    """No method but `snapshot` and `check` waits for the device."""

    kind: str  # a snapshot can be restored only into envs of the same kind
    num_envs: int
    device: torch.device
    read: TensorReader
    info_names: Sequence[str]
    """The objective's `info_columns`, followed by the other keys of `info_metrics`."""
    was_interrupted = False
    """Set by whoever has left the envs in other episodes. The collector then begins new ones."""

    @abc.abstractmethod
    def start(self, rng: np.random.Generator) -> Features:
        """Begin an episode in every env."""

    @abc.abstractmethod
    def step(self, actions: Any) -> TensorStep:
        """Take a batch of actions of the env's space: a tensor, or dicts and tuples of them."""

    @abc.abstractmethod
    def snapshot(self) -> Any:
        """Return the envs' state as plain data and NumPy arrays, or None if it cannot be saved."""

    @abc.abstractmethod
    def restore(self, snapshot: Any) -> bool:
        """Go back to a snapshot, and return whether it fits. The collector has the observations."""

    def check(self) -> None:
        """Called after each rollout. It may wait, to find a fault that no single step shows."""

    def close(self) -> None:
        """Release the simulator."""


def assign(held: Any, values: Any) -> Any:
    """Write nested tensors into `held`, where a CUDA graph reads them. Empty, it gets copies."""
    if not held:
        return tree_map(lambda value: value.clone(memory_format=torch.contiguous_format), values)
    tree_map(Tensor.copy_, held, values)
    return held


def saved_copy(tensors: Any) -> Any:
    return tree_map(lambda tensor: tensor.numpy(force=True).copy(), tensors)


def form_of(state: Any) -> Any:
    """Describe nested tensors by their types and shapes."""

    def of(part: Any) -> str:
        is_tensor = isinstance(part, Tensor)
        return f"{part.dtype} {list(part.shape)}" if is_tensor else type(part).__name__

    return tree_map(of, state)


def fits(held: Any, values: Any) -> bool:
    return bool(form_of(held) == form_of(values))


def where(by_env: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(by_env.view(-1, *[1] * (chosen.ndim - 1)), chosen, other)
