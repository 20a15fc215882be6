"""Checks that replay buffers will fit in memory. They take it only as they fill."""

import math
from collections.abc import Iterable

import psutil

from rollcast import formatting
from rollcast.errors import InputError
from rollcast.training.trainer import TrainerSpec


def check_fits(specs: Iterable[TrainerSpec], limit: float = math.inf) -> None:
    needed = sum(spec.buffer_bytes for spec in specs)
    if needed and needed > (free := min(psutil.virtual_memory().available, limit)):
        raise InputError(
            f"The steps to learn from need {formatting.size(needed)} of memory, and "
            f"{formatting.size(free)} is free. Lower `replay_buffer_config.capacity`, or for a "
            "dataset `top_fraction`."
        )
