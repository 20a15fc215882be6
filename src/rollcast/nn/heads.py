"""One head for each kind of action space.

A head's linear layer gives its outputs. For learning, they become a torch distribution. For acting,
they become actions, in NumPy or torch. `to_env` converts NumPy's to the env's action space.
"""

import abc
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rollcast.arrays import namespace_of
from rollcast.errors import InputError
from rollcast.nn import distributions
from rollcast.nn.layers import orthogonal
from rollcast.preprocessing.action_spaces import ActionPart, action_parts, is_nested
from rollcast.preprocessing.actions import ActionCoding
from rollcast.preprocessing.masks import ILLEGAL
from rollcast.preprocessing.spaces import Array, Space, is_real_bound
from rollcast.random_streams import Random
from rollcast.settings.model import ModelSettings

_LOG_STD_RANGE = (-20.0, 2.0)  # bounds a state-dependent scale, which an outlier could blow up
_INSIDE_BOUNDS = 0.999  # an action on a bound would be the tanh of infinity


class ActionHead(nn.Module, abc.ABC):
    def __init__(self, features: int, outputs: int) -> None:
        super().__init__()
        # torch warns about a layer with no outputs, as it is when all actions are pointer actions.
        with warnings.catch_warnings(action="ignore"):
            # The small gain makes the first policy nearly the same in every state.
            self.linear = orthogonal(nn.Linear(features, outputs), gain=0.01)
        self.noise_size = outputs

    @abc.abstractmethod
    def distribution(self, outputs: Tensor) -> distributions.Distribution: ...

    @abc.abstractmethod
    def mode(self, outputs: Any) -> Any:
        """Return the greedy action for each row."""

    def noise(self, rng: np.random.Generator, batch: tuple[int, ...]) -> Array:
        """Draw the noise that `sample` takes. An env runner draws a whole rollout's at once."""
        return rng.gumbel(size=(*batch, self.noise_size))

    def draw(self, random: Random) -> Any:
        """Draw the same kind of noise from tensors of keys, with a row for each."""
        return -(-random.uniform(self.noise_size).log()).log()

    def sample(self, outputs: Any, noise: Any) -> Any:
        return self.mode(outputs + noise)

    def from_encoded(self, actions: Tensor) -> Tensor:
        """Convert the results of `ActionCoding.encode` to the actions that `log_prob` takes."""
        return actions

    @abc.abstractmethod
    def to_env(self, actions: Array) -> Array: ...


class DiscreteHead(ActionHead):
    def __init__(self, features: int, space: "spaces.Discrete[np.int64]", pointers: int) -> None:
        """The last `pointers` actions are scored by the network's pointer, not by `linear`."""
        super().__init__(features, int(space.n) - pointers)
        self._start = int(space.start)
        self.noise_size = int(space.n)

    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        return distributions.Categorical(outputs)

    def mode(self, outputs: Any) -> Any:
        return outputs.argmax(-1)

    def to_env(self, actions: Array) -> Array:
        return actions + self._start if self._start else actions.copy()


class QHead(DiscreteHead):
    """Its outputs rank the actions. It explores ε-greedily, and ε is stored with its weights."""

    epsilon: Tensor

    def __init__(self, features: int, space: Space) -> None:
        assert isinstance(space, spaces.Discrete)
        super().__init__(features, space, pointers=0)
        self.register_buffer("epsilon", torch.ones(1))

    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        legal, best = outputs > ILLEGAL, outputs == outputs.amax(1, keepdim=True)
        at_random, greedy = (each / each.sum(1, keepdim=True) for each in (legal, best))
        return distributions.Categorical(greedy.lerp(at_random, self.epsilon).log().clamp(ILLEGAL))

    def noise(self, rng: np.random.Generator, batch: tuple[int, ...]) -> Array:
        """The last number decides whether to explore, and the others choose among equals."""
        return rng.random((*batch, self.noise_size + 1))

    def draw(self, random: Random) -> Any:
        return random.uniform(self.noise_size + 1)

    def sample(self, outputs: Any, noise: Any) -> Any:
        xp = namespace_of(outputs)
        explores = noise[:, -1:] < (self.epsilon.item() if xp is np else self.epsilon)
        allowed = xp.where(explores, outputs > ILLEGAL, outputs == xp.amax(outputs, 1)[:, None])
        return self.mode(allowed + noise[:, :-1])


class MultiDiscreteHead(ActionHead):
    """One categorical choice for each entry: of a MultiDiscrete, or of a Box of integers."""

    def __init__(self, features: int, part: ActionPart) -> None:
        super().__init__(features, sum(part.sizes))
        self._space, self._sizes, self._starts = part.space, part.sizes, part.starts

    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        return distributions.MultiCategorical(outputs, self._sizes)

    def mode(self, outputs: Any) -> Any:
        chosen = [part.argmax(-1) for part in _split(outputs, self._sizes)]
        return namespace_of(outputs).stack(chosen, -1)

    def to_env(self, actions: Array) -> Array:
        values = np.asarray(actions + self._starts, self._space.dtype)
        return values.reshape(-1, *self._space.shape)


class MultiBinaryHead(ActionHead):
    def __init__(self, features: int, space: spaces.MultiBinary) -> None:
        super().__init__(features, int(np.prod(space.shape)))
        self._shape = space.shape

    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        return distributions.Bernoulli(outputs)

    def mode(self, outputs: Any) -> Any:
        return _floats(outputs > 0)

    def noise(self, rng: np.random.Generator, batch: tuple[int, ...]) -> Array:
        return rng.logistic(size=(*batch, self.noise_size))

    def draw(self, random: Random) -> Any:
        return random.uniform(self.noise_size).logit()

    def to_env(self, actions: Array) -> Array:
        return actions.reshape(-1, *self._shape).astype(np.int8)


class BoxHead(ActionHead):
    """Outputs are the means, followed by the log-scales if those depend on the state."""

    def __init__(
        self, features: int, space: spaces.Box, model: ModelSettings, normalize: bool
    ) -> None:
        size = int(np.prod(space.shape))
        super().__init__(features, size if model.free_log_std else 2 * size)
        self.noise_size = size
        self._space, self._size = space, size
        self.is_squashed = model.squash_actions
        if self.is_squashed:
            self.register_buffer("quadrature", distributions.gauss_hermite(), persistent=False)
        self.log_std: nn.Parameter | None = None
        if model.free_log_std:
            self.log_std = nn.Parameter(torch.full((size,), model.log_std_init))
        else:
            nn.init.constant_(self.linear.bias[size:], model.log_std_init)

        self._low, self._high = space.low.ravel(), space.high.ravel()
        bounded = is_real_bound(self._low) & is_real_bound(self._high)
        is_unit = (self._low == -1).all() and (self._high == 1).all()  # so scaling changes nothing
        if self.is_squashed and not (bounded.all() and (normalize or is_unit)):
            raise InputError(
                "`model.squash_actions` needs `normalize_actions` and an action space with "
                f"finite bounds, and this one is {space}."
            )
        self.scaling = ActionCoding(space, normalize).scaling

    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        mean = outputs
        log_std: Tensor | None = self.log_std
        if log_std is None:
            mean, log_std = mean[:, : self._size], mean[:, self._size :].clamp(*_LOG_STD_RANGE)
        if self.is_squashed:
            return distributions.SquashedGaussian(mean, log_std, self.get_buffer("quadrature"))
        return distributions.Gaussian(mean, log_std)

    def mode(self, outputs: Any) -> Any:
        return outputs[:, : self._size]

    def noise(self, rng: np.random.Generator, batch: tuple[int, ...]) -> Array:
        return rng.standard_normal((*batch, self.noise_size), np.float32)

    def draw(self, random: Random) -> Any:
        return random.normal(self.noise_size)

    def sample(self, outputs: Any, noise: Any) -> Any:
        return self.mode(outputs) + namespace_of(outputs).exp(self.log_std_in(outputs)) * noise

    def log_std_in(self, outputs: Any) -> Any:
        if (free := self.log_std) is None:
            return outputs[:, self._size :].clip(*_LOG_STD_RANGE)
        return free if isinstance(outputs, Tensor) else free.numpy(force=True)

    def from_encoded(self, actions: Tensor) -> Tensor:
        return (
            actions.clamp(-_INSIDE_BOUNDS, _INSIDE_BOUNDS).atanh() if self.is_squashed else actions
        )

    def to_env(self, actions: Array) -> Array:
        center, radius = self.scaling
        scaled = center + radius * (np.tanh(actions) if self.is_squashed else actions)
        clipped: Array = np.minimum(np.maximum(scaled, self._low), self._high)
        return clipped.astype(self._space.dtype).reshape(-1, *self._space.shape)


class NestedHead(ActionHead):
    """The head of a Dict or Tuple: its parts' heads side by side, with flat actions."""

    def __init__(self, features: int, heads: Sequence[ActionHead], widths: Sequence[int]) -> None:
        self._sizes = [head.linear.out_features for head in heads]
        super().__init__(features, sum(self._sizes))
        with torch.no_grad():
            self.linear.bias.copy_(torch.cat([head.linear.bias for head in heads]))
        for head in heads:
            del head.linear  # one layer gives the outputs of all
        self.parts = nn.ModuleList(heads)
        self._heads, self._widths = tuple(heads), widths
        self._noise_sizes = [head.noise_size for head in heads]
        self.noise_size = sum(self._noise_sizes)

    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        pairs = zip(self._heads, outputs.split(self._sizes, 1), strict=True)
        return distributions.Joint([head.distribution(own) for head, own in pairs], self._widths)

    def mode(self, outputs: Any) -> Any:
        return _side_by_side([head.mode(own) for head, own in self.split(outputs)])

    def split(self, outputs: Any) -> list[tuple[ActionHead, Any]]:
        """Return each part's head, with its own columns of the outputs."""
        return list(zip(self._heads, _split(outputs, self._sizes), strict=True))

    def noise(self, rng: np.random.Generator, batch: tuple[int, ...]) -> Array:
        return np.concatenate([head.noise(rng, batch) for head in self._heads], -1)

    def draw(self, random: Random) -> Any:
        return torch.cat([head.draw(random) for head in self._heads], -1)

    def sample(self, outputs: Any, noise: Any) -> Any:
        own = (_split(outputs, self._sizes), _split(noise, self._noise_sizes))
        parts = [head.sample(*pair) for head, *pair in zip(self._heads, *own, strict=True)]
        return _side_by_side(parts)

    def from_encoded(self, actions: Tensor) -> Tensor:
        pairs = zip(self._heads, actions.split(list(self._widths), 1), strict=True)
        return torch.cat([head.from_encoded(own) for head, own in pairs], 1)

    def to_env(self, actions: Array) -> Array:
        pairs = zip(self._heads, _split(actions, self._widths), strict=True)
        parts = [head.to_env(own).reshape(own.shape) for head, own in pairs]
        return np.concatenate(parts, 1, dtype=np.float64)


def _floats(values: Any) -> Any:
    return values.float() if isinstance(values, Tensor) else values.astype(np.float32)


def _side_by_side(parts: list[Any]) -> Any:
    return namespace_of(parts[0]).concatenate([_floats(part) for part in parts], 1)


def _split(rows: Any, widths: Sequence[int]) -> Iterator[Any]:
    stop = 0
    for width in widths:
        yield rows[:, stop : (stop := stop + width)]


def action_head(
    features: int, space: Space, model: ModelSettings, normalize: bool, pointers: int = 0
) -> ActionHead:
    parts = action_parts(space)
    box_only = ("squash_actions", "log_std_init")
    unused = [f"model.{name}" for name in box_only if not model.is_default(name)]
    if unused and not any(part.is_continuous for part in parts):
        raise InputError(
            f"`{unused[0]}` has no effect on the action space {space}: it has no Box of floats."
        )

    def head_of(part: ActionPart) -> ActionHead:
        if part.is_continuous:
            return BoxHead(features, part.space, model, normalize)
        if part.sizes:
            return MultiDiscreteHead(features, part)
        return MultiBinaryHead(features, part.space)

    if isinstance(space, spaces.Discrete):
        return DiscreteHead(features, space, pointers)
    if is_nested(space):
        return NestedHead(features, list(map(head_of, parts)), [part.width for part in parts])
    return head_of(parts[0])
