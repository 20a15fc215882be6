"""The network's newest action, in NumPy, without torch's cost per call.

A product is taken per context, so that a context gives the same bits alone and in a batch.
"""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from rollcast.algorithms.dt.network import Block, DecisionTransformer
from rollcast.preprocessing.spaces import Array

_NORM_EPSILON = np.float32(1e-5)  # torch's default


def _array(tensor: Tensor) -> Array:
    return np.array(tensor.numpy(force=True), order="C")


def _centered(tensor: Tensor) -> Tensor:
    """Every reader of a token subtracts its mean, so its writers can do that once, in advance."""
    return tensor - tensor.mean(0)


def _after(norm: nn.LayerNorm, weight: Tensor, bias: Tensor | float = 0) -> tuple[Tensor, Tensor]:
    """A layer that also applies the gain and the bias of the norm before it."""
    return weight * norm.weight, bias + weight @ norm.bias


class _Linear:
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self._weight, self._bias = _array(weight.T), _array(bias)

    def __call__(self, x: Array) -> Array:
        outputs: Array = x @ self._weight
        outputs += self._bias
        return outputs


def _without_mean(x: Array) -> Array:
    return np.asarray(x - (np.einsum("btf->bt", x) / x.shape[-1])[..., None])


def _normed(centered: Array) -> Array:
    """What is left of a layer norm."""
    variance = np.vecdot(centered, centered) / centered.shape[-1]
    normed: Array = centered * (1 / np.sqrt(variance + _NORM_EPSILON))[..., None]
    return normed


class _Block:
    def __init__(self, block: Block) -> None:
        own, norm = block.projections(), block.attention_norm
        self._heads = block.heads
        self._key, self._value = (w if w is None else _Linear(*_after(norm, w)) for w in own[2:4])
        query = (own.query, own.query_bias)
        out: tuple[Tensor, Tensor] = (own.out, block.attention_out.bias)
        if own.key is None:  # the keys and values are the normed tokens, with their gain and bias
            query = (own.query * norm.weight[:, None], own.query_bias * norm.weight)
            out = _after(norm, *out)
        self._query, self._out = _Linear(*_after(norm, *query)), _Linear(*map(_centered, out))
        # relu(h + b) = max(h, -b) + b, and that last b joins the next layer's bias.
        weight, bias = _after(block.mlp_norm, block.mlp_in.weight, block.mlp_in.bias)
        self._mlp_in, self._floor = _array(weight.T), _array(-bias)
        self._mlp_out = _Linear(*map(_centered, (block.mlp_out.weight, block.mlp_out(bias))))

    def __call__(self, x: Array, bias: Array, read: slice) -> Array:
        normed = _normed(x)
        keys = self._by_head(normed, self._key).swapaxes(2, 3)
        weights = self._by_head(normed[:, read], self._query) @ keys
        weights += bias[read]
        weights -= weights.max(-1, keepdims=True)
        np.exp(weights, out=weights)
        weights /= np.einsum("bhqk->bhq", weights)[..., None]
        attended = (weights @ self._by_head(normed, self._value)).swapaxes(1, 2)
        x = x[:, read] + self._out(attended.reshape(len(x), -1, x.shape[-1]))
        hidden = _normed(x) @ self._mlp_in
        x += self._mlp_out(np.maximum(hidden, self._floor, out=hidden))
        return x

    def _by_head(self, x: Array, layer: _Linear | None) -> Array:
        return (layer(x) if layer else x).reshape(*x.shape[:2], self._heads, -1).swapaxes(1, 2)


class NumpyTransformer:
    """A copy of the weights as they are now, rearranged for acting."""

    @torch.no_grad()
    def __init__(self, network: DecisionTransformer) -> None:
        self._spec, self._coding = network.spec, network.coding
        self._mean = _array(network.observation_mean)
        self._deviation = _array(network.observation_deviation)
        per_return = network.embed_return.weight[:, 0] / network.return_scale
        self._per_return = _array(per_return * self._spec.return_conditioning)
        self._return_bias = _array(network.embed_return.bias)
        self._embed_obs = _Linear(network.embed_obs.weight, network.embed_obs.bias)
        action = network.embed_action
        self._embed_action: Callable[[Array], Array] = _array(action.weight).__getitem__
        if isinstance(action, nn.Linear):
            self._embed_action = _Linear(action.weight, action.bias)
        self._time = _array(network.embed_time.weight)
        self._gain, self._bias = _array(network.embed_norm.weight), _array(network.embed_norm.bias)
        self._blocks = [_Block(block) for block in network.blocks if isinstance(block, Block)]
        head = cast(nn.Linear, network.heads["actions"])
        self._head = _Linear(*_after(network.final_norm, head.weight, head.bias))
        order = np.arange(3 * self._spec.max_seq_len - 1)
        self._causal = np.where(order[:, None] >= order, np.float32(0), np.float32(-np.inf))

    def __call__(self, obs: Array, actions: Array, returns_to_go: Array, t: Array) -> Array:
        """Each is [context, step, ...], with `t` -1 for padding. The last action is not read."""
        real_steps = (t >= 0).sum(1)
        outputs, counts = (
            np.empty((len(t), self._coding.size), np.float32),
            set(real_steps.tolist()),
        )
        for count in counts:  # padding is cut off, in place of being masked
            rows = real_steps == count if len(counts) > 1 else slice(None)
            columns = (column[rows, -count:] for column in (obs, actions, returns_to_go, t))
            outputs[rows] = self._unpadded(*columns)
        return np.where(self._coding.squashed, np.tanh(outputs), outputs)

    def _unpadded(self, obs: Array, actions: Array, returns_to_go: Array, t: Array) -> Array:
        x = np.empty((*t.shape, 3, self._spec.embed_dim), np.float32)
        x[:, :, 0] = returns_to_go[..., None] * self._per_return + self._return_bias
        x[:, :, 1] = self._embed_obs((obs - self._mean) / self._deviation)
        x[:, :, 2] = self._embed_action(actions)
        x += self._time.take(t, axis=0, mode="clip")[:, :, None]
        tokens = _normed(_without_mean(x.reshape(len(t), -1, x.shape[-1])[:, :-1]))
        tokens = _without_mean(tokens * self._gain + self._bias)
        causal = self._causal[: tokens.shape[1], : tokens.shape[1]]
        for block in self._blocks:
            tokens = block(tokens, causal, slice(-1 if block is self._blocks[-1] else 0, None))
        return self._head(_normed(tokens))[:, 0]
