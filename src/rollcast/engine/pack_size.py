"""Decides how many trials `sweep.pack: auto` puts in a pack. A rule does, as timings vary."""

import math
import sys
from typing import NamedTuple

from rollcast.engine.gpu_choice import networks_in_a_learner, work_of_an_update
from rollcast.engine.memory import bytes_to_train
from rollcast.engine.state import DriverState
from rollcast.settings.algorithm import AlgorithmSettings

# On a CPU, a pack saves the cost of calls. Work is an update's weights times its rows.
_FEWEST_ON_A_CORE, _MOST_ON_A_CORE = 4, 32
_MOST_WORK_ON_A_CORE = 16e6  # with more, the products take nearly all the time
_MEMORY_OF_A_CORE = 4 << 30  # assumed, so that the size is the same on any node
_UPDATES_TO_REPAY_FUSING = 5_000  # at least, as a pack's members already share the cost of calls
_MOST_ON_A_GPU = 1024
_WORK_THAT_FILLS_A_GPU = 8e9
_MARGIN = 4  # times the least memory, for gradients of activations and the pools of CUDA graphs
_MARGIN_OF_A_GPUS_BUFFER = 5  # with less room, it would stay on the host


class PackChoice(NamedTuple):
    size: int
    """1 means that packing is no faster."""
    is_fused: bool
    reason: str
    """Why the size is no greater, as a clause that can follow "as"."""


def choose_pack(
    state: DriverState, trials: int, updates_each: int | None, device_memory: int | None, cores: int
) -> PackChoice:
    """Choose for this many trials of one shape, on one GPU or else on `cores` CPU cores.

    `device_memory` is the GPU's, in bytes. `updates_each` is None if a trial's length is unknown.
    """
    work = max(work_of_an_update(state), 1)
    needed = _MARGIN * networks_in_a_learner(state) * bytes_to_train(state)
    stored = sum(spec.buffer_bytes for spec in state.trainer_specs().values())
    buffer, dataset = (stored, 0) if state.sampling else (0, stored)  # members share a dataset
    if device_memory is None:
        share, fewest = math.ceil(trials / cores), _FEWEST_ON_A_CORE
        limits = {
            "its updates are too large to gain from it on a CPU": (
                math.inf if work <= _MOST_WORK_ON_A_CORE else 1
            ),
            "each core has only so many trials": share,
            "more would not fit in a core's memory": _MEMORY_OF_A_CORE // (needed + buffer),
            "more would be no faster": _MOST_ON_A_CORE,
        }
    else:
        share, fewest = trials, 2
        room, needed = device_memory - 2 * dataset, needed + _MARGIN_OF_A_GPUS_BUFFER * buffer
        limits = {
            "there are only so many trials": share,
            "more would not fit in the GPU's memory": room // needed,
            "that is enough to keep the GPU busy": min(
                _WORK_THAT_FILLS_A_GPU // work, _MOST_ON_A_GPU
            ),
        }
    reason = min(limits, key=limits.__getitem__)
    size = 1
    if limits[reason] >= fewest:  # an empty slot costs as much as a full one, so even them out
        size = math.ceil(share / math.ceil(share / limits[reason]))
    updates = math.ceil(share / size) * updates_each if updates_each else sys.maxsize
    return PackChoice(size, _is_fused(state.settings, updates, device_memory is not None), reason)


def _is_fused(settings: AlgorithmSettings, updates: int, is_on_gpu: bool) -> bool:
    """A pack is fused from its first update or never, since the two round differently.

    On a CPU, it is if one trial would come to be compiled in as many `updates` as the pack takes.
    """
    if is_on_gpu:
        return settings.compile is not False
    least = _UPDATES_TO_REPAY_FUSING if settings.compile == "auto" else 0
    return updates > max(settings.first_compiled_update(), least)
