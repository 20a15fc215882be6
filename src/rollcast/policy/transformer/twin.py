"""The network's newest action, in NumPy, without torch's cost per call.

A product is taken per context, so that a context gives the same bits alone and in a batch.
"""

import numpy as np

from rollcast.policy.spaces import Array
from rollcast.policy.transformer.network import DecisionTransformer

_NORM_EPSILON = np.float32(1e-5)  # torch's default


class NumpyTransformer:
    """Reads the live weights through views."""

    def __init__(self, network: DecisionTransformer) -> None:
        self._spec, self._coding = network.spec, network.coding
        self._weights = {name: value.numpy() for name, value in network.state_dict().items()}
        order = np.arange(3 * self._spec.max_seq_len - 1)
        self._is_earlier, self._is_itself = order[:, None] > order, order[:, None] == order

    def __call__(self, obs: Array, actions: Array, returns_to_go: Array, t: Array) -> Array:
        """Each is [context, step, ...], with `t` -1 for padding. The last action is not read."""
        spec, weights = self._spec, self._weights
        returns = returns_to_go[..., None] / weights["return_scale"]
        standardized = (obs - weights["observation_mean"]) / weights["observation_deviation"]
        x = np.empty((*t.shape, 3, spec.embed_dim), np.float32)
        x[:, :, 0] = self._linear("embed_return", returns * spec.return_conditioning)
        x[:, :, 1] = self._linear("embed_obs", standardized)
        if self._coding.is_discrete:
            x[:, :, 2] = weights["embed_action.weight"][actions]
        else:
            x[:, :, 2] = self._linear("embed_action", actions)
        x += weights["embed_time.weight"][np.minimum(np.maximum(t, 0), spec.horizon - 1), None]
        tokens = self._norm("embed_norm", x.reshape(len(t), -1, spec.embed_dim)[:, :-1])

        is_real = np.repeat(t >= 0, 3, axis=1)[:, None, None, :-1]
        sees = (is_real & self._is_earlier) | self._is_itself
        bias = np.where(sees, np.float32(0), np.float32(-np.inf))
        for index in range(spec.num_layers):
            read = slice(-1, None) if index == spec.num_layers - 1 else slice(None)
            tokens = self._block(f"blocks.{index}.", tokens, bias, read)
        outputs = self._linear("heads.actions", self._norm("final_norm", tokens))[:, 0]
        return np.where(self._coding.squashed, np.tanh(outputs), outputs)

    def _block(self, prefix: str, x: Array, bias: Array, read: slice) -> Array:
        def by_head(name: str, inputs: Array) -> Array:
            outputs = self._linear(prefix + name, inputs)
            return outputs.reshape(*inputs.shape[:2], self._spec.num_heads, -1).swapaxes(1, 2)

        normed = self._norm(prefix + "attention_norm", x)
        queries = by_head("query", normed[:, read])
        scores = queries @ by_head("key", normed).swapaxes(2, 3)
        scores *= np.float32(queries.shape[-1] ** -0.5)
        scores += bias[:, :, read]
        scores = np.exp(scores - scores.max(-1, keepdims=True))
        attended = (scores / scores.sum(-1, keepdims=True)) @ by_head("value", normed)
        joined = attended.swapaxes(1, 2).reshape(len(x), -1, x.shape[-1])
        x = x[:, read] + self._linear(prefix + "attention_out", joined)
        hidden = self._linear(prefix + "mlp_in", self._norm(prefix + "mlp_norm", x))
        return np.asarray(x + self._linear(prefix + "mlp_out", np.maximum(hidden, 0, out=hidden)))

    def _linear(self, name: str, x: Array) -> Array:
        outputs: Array = x @ self._weights[f"{name}.weight"].T
        outputs += self._weights[f"{name}.bias"]
        return outputs

    def _norm(self, name: str, x: Array) -> Array:
        centered: Array = x - x.sum(-1, keepdims=True) / x.shape[-1]
        variance = np.square(centered).sum(-1, keepdims=True) / x.shape[-1]
        centered /= np.sqrt(variance + _NORM_EPSILON)
        centered *= self._weights[f"{name}.weight"]
        centered += self._weights[f"{name}.bias"]
        return centered
