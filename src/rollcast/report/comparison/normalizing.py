"""Put the envs' scores on one scale, on which 0 is bad and 1 is good."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rollcast.errors import InputError, suggestion
from rollcast.settings import yaml_io

Reference = Mapping[str, Sequence[float]] | str | os.PathLike[str]
_FORM = "two different numbers, the scores that count as 0 and as 1, as in `CartPole-v1: [22, 500]`"

BY_REFERENCE = "Scores are normalised for each env by the given reference scores."
BY_RANGE = (
    "Scores are normalised for each env: 0 is the worst score of any seed here, and 1 is the best. "
    "So they change with the methods compared, which reference scores (--reference) avoid."
)


def given_ends(reference: Reference, envs: Sequence[str]) -> dict[str, tuple[float, float]]:
    """Return each env's scores that count as 0 and as 1. The reference may list other envs too."""
    given: Mapping[Any, Any]
    if isinstance(reference, Mapping):
        given, source = reference, "`reference`"
    elif isinstance(reference, str | os.PathLike):
        given, source = yaml_io.load(Path(reference).expanduser()), os.fspath(reference)
    else:
        raise InputError(f"`reference` should be a file, or give each env {_FORM}.")
    by_name, ends = {str(env): pair for env, pair in given.items()}, {}
    for env in envs:
        if env not in by_name:
            hint = suggestion(env, by_name.keys() - set(envs))
            raise InputError(f"{source} has no scores for `{env}`, and every env needs them.{hint}")
        try:
            low, high = map(float, () if isinstance(by_name[env], str) else by_name[env])
        except (TypeError, ValueError):
            low = high = math.nan
        if low == high or not math.isfinite(high - low):
            raise InputError(f"{source}: `{env}` needs {_FORM}.")
        ends[env] = low, high
    return ends


def normalized(scores: Sequence[float], zero: float, one: float) -> list[float]:
    """Where all scores are equal, each is the best."""
    return [(score - zero) / (one - zero) if one != zero else 1.0 for score in scores]
