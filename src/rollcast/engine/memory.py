"""Refuses networks, batches and replay buffers that cannot fit in memory, before they take it.

Every figure is the least that training needs, so nothing that fits is refused.
"""

import contextlib
import math
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from rollcast.engine.state import DriverState
from rollcast.engine.trainer import TrainerSpec
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.spec import PolicySpec
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.limits import free_memory, require

_FLOAT = 4
# The weights, Adam's two moments, a backup of those three, the mask of the decay, and the gradient
# in parts and joined.
_COPIES_IN_A_LEARNER = 9
_BYTES_PER_STEP = 12  # beside its observation: the action, the reward and the flags
_BYTES_PER_ENV = 400  # its random generator
_OVERFLOW = re.compile("size calculation overflowed|Overflow when unpacking long")
_SMALLER_NETWORK = "Use fewer or narrower layers."
_SMALLER_BUFFER = "Lower `replay_buffer_config.capacity`, or for a dataset `top_fraction`."


def build_if_it_fits(
    build: Callable[[], DriverState], settings: AlgorithmSettings, learners: int
) -> DriverState:
    """Build a model that this many learners on this machine are to train. That may be none."""
    free = free_memory(learners + bool(settings.num_learners) or 1)
    share = settings.num_gpus_per_learner
    on_cpu = 0 if (torch.cuda.device_count() if share == "auto" else share) else learners
    copies = 1 + (0 if settings.may_freeze_weights else _COPIES_IN_A_LEARNER * on_cpu)
    with _counting_weights(copies, free) as weights:
        model = build()
    if not learners:
        return model
    trained = [model.networks[name] for name in model.trainer_specs()]
    learning = sum(p.nbytes for each in trained for p in each.parameters() if p.requires_grad)
    needs = {
        ("The networks need", _SMALLER_NETWORK): max(
            copies * sum(weights), (1 + _COPIES_IN_A_LEARNER * on_cpu) * learning
        ),
        ("The steps to learn from need", _SMALLER_BUFFER): learners
        * sum(spec.buffer_bytes for spec in model.trainer_specs().values()),
    }
    if model.sampling:
        runners = model.sampling.settings
        envs = 0 if runners.num_env_runners else runners.num_envs
        advice = "Lower `num_envs_per_env_runner`."
        needs[f"{envs:,} envs need", advice] = envs * _BYTES_PER_ENV
    key, held, at_once = settings.batch_size()
    vector, pixels = _observation_size(model)
    batch = learners * held * (_FLOAT * vector + pixels + _BYTES_PER_STEP)
    if len(trained) == 1:  # with several, each sees an unknown share of the rows
        batch += on_cpu * at_once * _FLOAT * (pixels + _activations(trained[0]))
    needs["A batch needs", f"Lower `{key}`."] = batch
    (what, advice), largest = max(needs.items(), key=lambda need: need[1])
    require(largest, free, what, advice)
    require(sum(needs.values()), free, "Training needs", advice)
    return model


def bytes_to_train(model: DriverState) -> int:
    """Return the least that a learner needs for the policy and a batch, without any buffer."""
    _, held, at_once = model.settings.batch_size()
    networks = nn.ModuleList(model.networks[name] for name in model.trainer_specs())
    vector, pixels = _observation_size(model)
    return int(
        _COPIES_IN_A_LEARNER * sum(each.nbytes for each in networks.parameters())
        + held * (_FLOAT * vector + pixels + _BYTES_PER_STEP)
        + at_once * _FLOAT * (pixels + _activations(networks))
    )


def check_buffers_fit(specs: Iterable[TrainerSpec]) -> None:
    """They take their memory only as they fill, which can be hours into a run."""
    if needed := sum(spec.buffer_bytes for spec in specs):
        require(needed, free_memory(), "The steps to learn from need", _SMALLER_BUFFER)


@contextlib.contextmanager
def _counting_weights(copies: int, free: float) -> Iterator[list[int]]:
    """Yield the bytes of each new parameter. A layer registers one before it fills it."""
    sizes: list[int] = []
    thread, total = threading.get_ident(), 0

    def count(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        nonlocal total
        if threading.get_ident() == thread and not nn.parameter.is_lazy(parameter):
            sizes.append(parameter.nbytes)
            total += parameter.nbytes
            require(copies * total, free, "The networks need", _SMALLER_NETWORK)

    with nn.modules.module.register_module_parameter_registration_hook(count):
        try:
            yield sizes
        except (RuntimeError, TypeError) as error:  # the system would not even promise the memory
            if asked := re.search(r"you tried to allocate (\d+) bytes", str(error)):
                require(copies * int(asked[1]), free, "The networks need", _SMALLER_NETWORK)
            if _OVERFLOW.search(str(error)):
                require(2**63, free, "The networks need", _SMALLER_NETWORK)
            raise


def _observation_size(model: DriverState) -> tuple[int, int]:
    """Return the numbers and the pixels in the smallest observation that any network gets."""
    owners: Any = model.sampling.actors if model.sampling else model.networks
    specs = [getattr(owner, "spec", None) for owner in owners.values()]
    readers = [ObservationReader(spec) for spec in specs if isinstance(spec, PolicySpec)]
    sizes = (
        (reader.flatten.size, sum(math.prod(image.shape) for image in reader.images.values()))
        for reader in readers
    )
    return min(sizes, key=sum, default=(0, 0))


def _activations(network: nn.Module) -> int:
    """Return how many numbers the backward pass keeps for each row."""
    dense = (each for each in network.modules() if isinstance(each, nn.Linear))
    return sum(layer.out_features for layer in dense if layer.weight.requires_grad)
