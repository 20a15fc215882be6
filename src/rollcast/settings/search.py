"""Finds, checks and samples the search spaces in an experiment, like `{uniform: [0.9, 1]}`."""

import copy
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollcast.errors import InputError

LISTED = ("grid_search", "choice")
RANGES = {
    "uniform": "[low, high]",
    "loguniform": "[low, high]",
    "randint": "[low, high]",
    "quniform": "[low, high, step]",
    "qloguniform": "[low, high, step]",
    "qrandint": "[low, high, step]",
    "lograndint": "[low, high]",
    "qlograndint": "[low, high, step]",
    "randn": "[mean, sd]",
    "qrandn": "[mean, sd, step]",
}
KINDS = (*LISTED, *RANGES)
Path = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Space:
    """One search space and its key path. As in Tune, `randint` leaves out its upper end."""

    path: Path
    kind: str
    arguments: list[Any]

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    def extremes(self) -> list[Any]:
        """Return every listed value, the two ends of a range, or a normal distribution's mean."""
        if self.kind in LISTED:
            return self.arguments
        low, high = self.arguments[:2]
        if self.is_normal:
            return [self.nearest(low)]
        return [low, high - 1] if self.is_whole and self.step == 1 else [low, high]

    def sample(self, rng: np.random.Generator) -> Any:
        if self.kind in LISTED:
            return self.arguments[rng.integers(len(self.arguments))]
        low, high = self.arguments[:2]
        if self.is_normal:
            return self.nearest(rng.normal(low, high))
        if self.is_whole:
            step = int(self.step or 1)
            first, last = (int(end) // step for end in self.extremes())
            if self.is_logarithmic:
                return step * min(int(first * ((last + 1) / first) ** rng.random()), last)
            return step * int(rng.integers(first, last + 1))
        if self.is_logarithmic:
            return self.nearest(math.exp(rng.uniform(math.log(low), math.log(high))))
        return self.nearest(rng.uniform(low, high))

    def nearest(self, value: float) -> float:
        """Clip `value` to the range, and round it to the range's step."""
        low, high = (-math.inf, math.inf) if self.is_normal else self.extremes()
        if self.step:
            value = round(value / self.step) * self.step
            value = value if isinstance(value, int) else float(f"{value:.12g}")  # 0.1 × 3 is 0.3
        return min(max(value, low), high)

    @property
    def step(self) -> float | None:
        return self.arguments[2] if self.kind.startswith("q") else 1 if self.is_whole else None

    @property
    def is_whole(self) -> bool:
        return self.kind.endswith("randint")

    @property
    def is_normal(self) -> bool:
        return self.kind.endswith("randn")

    @property
    def is_logarithmic(self) -> bool:
        return "log" in self.kind


def is_space(value: object) -> bool:
    return isinstance(value, dict) and any(kind in value for kind in KINDS)


def find(values: Any, path: Path = ()) -> Iterator[Space]:
    """Yield every search space in `values`, and refuse those that are malformed."""
    if is_space(values):
        yield _checked(path, values)
    elif isinstance(values, dict | list):
        for key, item in values.items() if isinstance(values, dict) else enumerate(values):
            yield from find(item, (*path, key))


def has_space(values: Any) -> bool:
    return any(find(values))


def fill(values: dict[str, Any], spaces: list[Space], params: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `values` in which the spaces are replaced by their values in `params`."""
    result = copy.deepcopy(values)
    for space in spaces:
        if space.name in params:
            parent = result
            for key in space.path[:-1]:
                parent[key] = copy.copy(parent[key])  # a YAML alias may share it
                parent = parent[key]
            parent[space.path[-1]] = copy.deepcopy(params[space.name])
    return result


def _checked(path: Path, written: dict[str, Any]) -> Space:
    kind = next(kind for kind in KINDS if kind in written)
    space = Space(path, kind, written[kind])
    problem = "must be the only key of its mapping" if len(written) > 1 else _problem(space)
    if problem:
        raise InputError(f"`{space.name}`: `{kind}` {problem}.")
    return space


def _problem(space: Space) -> str | None:
    kind, arguments = space.kind, space.arguments
    if kind in LISTED:
        if not isinstance(arguments, list):
            return f"takes a list of values, not {arguments!r}"
        if not arguments:
            return "is empty"
        return "cannot hold another search space" if any(find(arguments, space.path)) else None

    is_numbers = isinstance(arguments, list) and all(
        type(number) in (int, float) and math.isfinite(number) for number in arguments
    )
    if not is_numbers or len(arguments) != RANGES[kind].count(",") + 1:
        return f"takes the numbers {RANGES[kind]}, not {arguments!r}"
    low, high = arguments[:2]
    if space.is_normal:
        return None if min(arguments[1:]) > 0 else f"needs a positive sd and step, not {arguments}"
    if low >= high:
        return f"needs low < high, but its bounds {arguments[:2]} are reversed or equal"
    if space.is_logarithmic and low <= 0:
        return f"needs positive bounds, not {arguments}"
    if space.is_whole and (any(number % 1 for number in arguments) or max(-low, high) >= 2**63):
        return f"needs whole numbers, not {arguments}"
    if kind.startswith("q"):
        step = arguments[2]
        if step <= 0 or not all(math.isclose(b / step, round(b / step)) for b in (low, high)):
            return f"needs a positive step that divides both bounds, not {arguments}"
    return None
