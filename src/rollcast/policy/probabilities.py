"""The probability of an action as the env gets it, for `collect`, `serve` and importance sampling.

With real entries it is a density in the env's units, times the probability of the other entries.
An entry on a bound counts with the mass that is clipped or rounded onto that bound. Real entries
that were chosen for certain have no density, which is NaN here, as is all else that is unknown.

Actions are flat, as `ActorStep.env_actions`, with a row for each step. Results are float64.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rollcast.nn import heads
from rollcast.preprocessing.action_spaces import ActionPart, action_parts
from rollcast.preprocessing.masks import ILLEGAL, MaskReader
from rollcast.preprocessing.spaces import Array, Space

Distribution = Callable[[Array], Array]
"""Of one part of an action. It maps that part's values, [row, entry], to their probabilities."""


def exploring(actor: Any, outputs: Array, actions: Array) -> Array:
    """Return how likely the actor is to sample each action, given the `outputs` of that step."""
    distributions = actor.distributions(np.asarray(outputs, np.float64))
    if distributions is None:
        return np.full(len(actions), np.nan)
    return _joint(actor.spec.action_space, distributions, actions)


def for_certain(space: Space, chosen: Array, actions: Array) -> Array:
    """Return how likely each action is for a greedy policy or a rule that takes `chosen`."""
    rows = _rows(chosen)
    certain = [Certain(part, rows[:, part.columns]) for part in action_parts(space)]
    return _joint(space, certain, actions)


def at_random(space: Space, actions: Array, legal: Array | None = None) -> Array:
    """Return how likely each action is as a random one. `legal` are concatenated masks."""
    parts = action_parts(space)
    sizes = [sum(part.sizes) for part in parts]
    if legal is None:
        legal = np.ones((len(actions), sum(sizes)), bool)
    distributions: list[Distribution] = []
    for part, own in zip(parts, np.split(legal, np.cumsum(sizes)[:-1], axis=1), strict=True):
        if part.sizes:
            distributions.append(Categorical.of(part, np.where(own, 0, ILLEGAL)))
        elif part.is_continuous:
            distributions.append(_Sampled(part.space))
        else:
            distributions.append(Bernoulli(np.zeros((len(actions), part.width))))
    return _joint(space, distributions, actions)


def mixed(own: Array, share: float, space: Space, actions: Array, legal: Array | None) -> Array:
    """Return the probabilities where a `share` of the steps take a random action.

    `own` are those without that, and `legal` are the steps' concatenated masks.
    """
    if not share:
        return own
    drawn = at_random(space, actions, legal)
    return drawn if share == 1 else (1 - share) * own + share * drawn


def legal_in(actor: Any, outputs: Array) -> Array | None:
    """Return the concatenated masks under which an actor gave these outputs, if it has masks."""
    masks: MaskReader | None = actor.reader_spec and actor.read.masks
    return outputs[:, masks.logits] > ILLEGAL if masks else None


@dataclasses.dataclass(frozen=True)
class Categorical:
    part: ActionPart
    probabilities: Array
    """Those of each entry's choices, side by side."""

    @classmethod
    def of(cls, part: ActionPart, logits: Array) -> "Categorical":
        firsts = np.cumsum(part.sizes) - part.sizes

        def of_each_entry(reduction: np.ufunc, values: Array) -> Array:
            return reduction.reduceat(values, firsts, axis=1).repeat(part.sizes, axis=1)

        weights = np.exp(logits - of_each_entry(np.maximum, logits))
        return cls(part, weights / of_each_entry(np.add, weights))

    @classmethod
    def epsilon_greedy(
        cls, part: ActionPart, values: Array, epsilon: float, legal: Array, splits_ties: bool
    ) -> "Categorical":
        best = np.arange(values.shape[1]) == values.argmax(1)[:, None]
        if splits_ties:
            best = values == values.max(1, keepdims=True)
        greedy, drawn = (each / each.sum(1, keepdims=True) for each in (best, legal))
        return cls(part, (1 - epsilon) * greedy + epsilon * drawn)

    def __call__(self, values: Array) -> Array:
        sizes, index = np.array(self.part.sizes), values - self.part.starts
        exists = (index >= 0) & (index < sizes) & (index == np.floor(index))
        places = np.where(exists, index, 0).astype(np.int64) + np.cumsum(sizes) - sizes
        return np.asarray(np.take_along_axis(self.probabilities, places, 1) * exists)


@dataclasses.dataclass(frozen=True)
class Bernoulli:
    logits: Array

    def __call__(self, values: Array) -> Array:
        likely = np.exp(-np.logaddexp(0, np.where(values == 1, -self.logits, self.logits)))
        return np.asarray(likely * ((values == 0) | (values == 1)))


@dataclasses.dataclass(frozen=True)
class Gaussian:
    """The env gets `offset + scale * u` for a Gaussian u, or its tanh, clipped to the bounds."""

    mean: Array
    log_std: Array
    offset: Array
    scale: Array
    low: Array
    high: Array
    is_squashed: bool

    def __call__(self, values: Array) -> Array:
        unit, slope = (values - self.offset) / self.scale, self.scale
        if self.is_squashed:
            # tanh never reaches a bound, but float32 rounds it onto one from about here.
            rounded = _single(values)
            spacing = np.abs(rounded - np.nextafter(rounded, _single(self.offset))) / self.scale
            edge = 1 - np.clip(spacing, 2.0**-24, 1) / 2
            unit = np.clip(unit, -edge, edge)
            unit, slope = np.arctanh(unit), slope * (1 - unit**2)
        std = np.exp(self.log_std)
        z = (unit - self.mean) / std
        result = _standard_normal(z) / (std * slope)
        is_low, is_high, is_inside = _against_bounds(values, self.low, self.high)
        on_bound = is_low | is_high
        beyond = np.where(is_low, -z, z)[on_bound] / math.sqrt(2)
        result[on_bound] = [math.erfc(each) / 2 for each in beyond.tolist()]
        return np.where(is_low & is_high, 1, result * is_inside)


@dataclasses.dataclass(frozen=True)
class Certain:
    part: ActionPart
    chosen: Array

    def __call__(self, values: Array) -> Array:
        if not self.part.is_continuous:
            return np.asarray(values == self.chosen, np.float64)
        is_fixed = (self.part.space.low == self.part.space.high).ravel()
        return np.where(_single(values) == _single(self.chosen), np.where(is_fixed, 1, np.nan), 0)


@dataclasses.dataclass(frozen=True)
class _Sampled:
    """What `Box.sample` draws: uniform with two bounds, exponential with one, or else Gaussian."""

    space: Any

    def __call__(self, values: Array) -> Array:
        low, high = (each.ravel().astype(np.float64) for each in (self.space.low, self.space.high))
        has_low, has_high = np.isfinite(low), np.isfinite(high)
        from_bound = np.minimum(np.abs(values - low), np.abs(high - values))
        density = np.where(has_low | has_high, np.exp(-from_bound), _standard_normal(values))
        density = np.where(has_low & has_high, 1 / np.where(low < high, high - low, 1), density)
        is_low, is_high, is_inside = _against_bounds(values, low, high)
        # On a bound, probabilities are masses, and a density has none there but for its rounding.
        rounding = np.spacing(np.abs(_single(values))).astype(np.float64) / 2
        return np.asarray(density * is_inside * np.where(is_low ^ is_high, rounding, 1))


def of_head(head: heads.ActionHead, space: Space, outputs: Array) -> list[Distribution]:
    """Return the distributions from which the head of an actor-critic samples."""
    pairs = head.split(outputs) if isinstance(head, heads.NestedHead) else [(head, outputs)]
    distributions: list[Distribution] = []
    for part, (own, logits) in zip(action_parts(space), pairs, strict=True):
        if isinstance(own, heads.BoxHead):
            bounds = (part.space.low.ravel(), part.space.high.ravel())
            spread = own.log_std_in(logits).astype(np.float64)
            distributions.append(
                Gaussian(own.mode(logits), spread, *own.scaling, *bounds, own.is_squashed)
            )
        elif isinstance(own, heads.QHead):
            epsilon, legal = own.epsilon.item(), logits > ILLEGAL
            distributions.append(Categorical.epsilon_greedy(part, logits, epsilon, legal, True))
        else:
            distributions.append(of_logits(part, logits))
    return distributions


def of_logits(part: ActionPart, logits: Array) -> Distribution:
    return Categorical.of(part, logits) if part.sizes else Bernoulli(logits)


def by_part(
    parts: Sequence[ActionPart], outputs: Array, per_real_entry: int
) -> Iterator[tuple[ActionPart, Array]]:
    """Split outputs that have one for each choice and each bit, and so many for a real entry."""
    stop = 0
    for part in parts:
        size = sum(part.sizes) or part.width * (per_real_entry if part.is_continuous else 1)
        yield part, outputs[:, stop : (stop := stop + size)]


def _joint(space: Space, distributions: Sequence[Distribution], actions: Array) -> Array:
    rows = _rows(actions)
    pairs = zip(action_parts(space), distributions, strict=True)
    entries = np.concatenate([own(rows[:, part.columns]) for part, own in pairs], axis=1)
    return np.where((entries == 0).any(1), 0, entries.prod(1))  # 0 also beside a NaN


def _rows(actions: Array) -> Array:
    array = np.asarray(actions, np.float64)
    return array.reshape(len(array), math.prod(array.shape[1:]))


def _against_bounds(values: Array, low: Array, high: Array) -> tuple[Array, Array, Array]:
    """Say which values are on the lower bound, on the upper one, and within or on them."""
    values, low, high = map(_single, (values, low, high))
    return values == low, values == high, (low <= values) & (values <= high)


def _single(values: Array) -> Array:
    """Round to float32, in which datasets hold actions, so that equal ones compare as equal."""
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def _standard_normal(z: Array) -> Array:
    return np.asarray(np.exp(-0.5 * z * z) / math.sqrt(2 * math.pi))
