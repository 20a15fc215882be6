"""The metrics of an update's optimiser steps: the check for NaNs, and their means."""

import math
from typing import Any

from torch import Tensor

from rollcast.errors import NonFiniteError
from rollcast.training.optimizer import GRADIENT_NORM

ByStep = dict[str, list[float]]


def require_finite(by_step: ByStep, weights: Tensor, where: str) -> None:
    """`where` ends the message, after "in optimiser step 3"."""
    # A NaN spreads to everything in the next step, so only the first one tells its source.
    step = 0
    for step, values in enumerate(zip(*by_step.values(), strict=True), start=1):
        for name, value in zip(by_step, values, strict=True):
            if not math.isfinite(value):
                source = "The gradient" if name == GRADIENT_NORM else f"The loss `{name}`"
                raise NonFiniteError(f"{source} became {value} in optimiser step {step} {where}")
    if not weights.isfinite().all():
        raise NonFiniteError(f"The weights became NaN or infinite in optimiser step {step} {where}")


def means(by_step: ByStep) -> dict[str, Any]:
    result = {name: math.fsum(values) / len(values) for name, values in by_step.items()}
    return result | {"num_updates": len(by_step[GRADIENT_NORM])}
