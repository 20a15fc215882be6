"""How a Decision Transformer chooses actions for a batch of episodes: in NumPy, and for ONNX."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from rollcast.algorithms.dt.network import Block, DecisionTransformer, DTSpec
from rollcast.errors import InputError
from rollcast.policy import probabilities
from rollcast.policy.actor import ActorStep, BatchActor
from rollcast.policy.onnx.graphs import PolicyGraph, Signature, float_tensor
from rollcast.preprocessing.features import MASK, VECTOR, Features
from rollcast.preprocessing.masks import ILLEGAL
from rollcast.preprocessing.memory import State
from rollcast.preprocessing.observation_reader import FlatSpec, ObservationReader
from rollcast.preprocessing.observations import checked_numbers
from rollcast.preprocessing.spaces import Array

_NORM_EPSILON = np.float32(1e-5)  # torch's default


class Context(NamedTuple):
    """The last steps of a batch of episodes. Each array is [episode, step, ...], oldest first."""

    obs: Array  # flattened
    actions: Array  # flattened, as the env takes them
    returns_to_go: Array  # before each step's reward; at the start, the last one is the target
    t: Array  # the timestep, or -1 for padding

    def advanced(self, obs: Array, rewards: Array) -> "Context":
        """Append a step whose action is still to be chosen. `rewards` are the previous step's."""
        returns_to_go = self.returns_to_go[:, -1] - rewards.astype(np.float32)
        newest = (obs, np.zeros_like(self.actions[:, 0]), returns_to_go, self.t[:, -1] + 1)
        pairs = zip(self, newest, strict=True)
        return Context(*(np.concatenate([old[:, 1:], new[:, None]], 1) for old, new in pairs))


class DTActor(BatchActor):
    def __init__(self, network: DecisionTransformer) -> None:
        self.network, self.coding = network, network.coding
        self.spec: DTSpec = network.spec
        reading = FlatSpec.with_masks(self.spec, self.spec.action_mask_source)
        self.read = ObservationReader(reading)
        self.flatten = self.read.flatten
        self.reader_spec = reading if self.read.masks else None
        self.target_return = self.spec.target_return
        self.refresh()

    def refresh(self) -> None:
        """Copy the network's current weights, to act with them from here on."""
        self._outputs = NumpyTransformer(self.network)

    def initial_state(self, episodes: int, target_return: float | None = None) -> State:
        """Return the `Context` from before the first step, as a dict."""
        shape = (episodes, self.spec.max_seq_len)
        context = Context(
            np.zeros((*shape, self.flatten.size), np.float32),
            np.zeros((*shape, len(self.coding.low)), np.float32),
            np.zeros(shape, np.float32),
            np.full(shape, -1),
        )
        context.returns_to_go[:, -1] = self.checked_target(target_return)
        return context._asdict()

    def step(
        self,
        observations: Features,
        state: State,
        rewards: Array,
        rng: np.random.Generator | None = None,
    ) -> ActorStep:
        """Choose greedy actions, or sample them if there is an `rng`."""
        context = Context(**state).advanced(observations[VECTOR], rewards)
        return self.choose(context, rng, observations.get(MASK))

    def choose(
        self, context: Context, rng: np.random.Generator | None = None, legal: Array | None = None
    ) -> ActorStep:
        """Choose the actions of the context's newest step, and write them into it."""
        coding = self.coding
        if rng and coding.is_continuous:
            raise InputError(
                "A Decision Transformer predicts one Box action, not a distribution, so it cannot "
                "explore."
            )
        past = coding.encode(context.actions[..., 0] if coding.is_discrete else context.actions)
        outputs = self._outputs(context.obs, past, context.returns_to_go, context.t)
        if legal is not None:
            outputs = np.where(legal, outputs, ILLEGAL)
        chosen = coding.choose(outputs, rng)
        context.actions[:, -1] = actions = coding.decode(chosen)
        env_actions = actions.reshape(len(actions), *coding.shape)
        return ActorStep(env_actions, context._asdict(), {VECTOR: context.obs}, outputs, chosen)

    def after(self, state: State, env_actions: Array) -> State:
        state["actions"][:, -1] = env_actions
        return state

    def distributions(self, outputs: Array) -> list[probabilities.Distribution]:
        """It samples only the discrete parts."""
        chosen = self.coding.decode(self.coding.choose(outputs))
        return [
            probabilities.Certain(part, chosen[:, part.columns])
            if part.is_continuous
            else probabilities.of_logits(part, own)
            for part, own in probabilities.by_part(self.coding.parts, outputs, 1)
        ]

    def checked_target(self, target_return: float | None) -> float:
        if target_return is None:
            return self.spec.target_return or 0.0
        if not self.spec.return_conditioning:
            raise InputError(
                "This policy was trained without `return_conditioning`, so `target_return` would "
                "have no effect."
            )
        return float(checked_numbers(target_return, (), "`target_return`"))


class DTGraph(PolicyGraph):
    """Restates `DTActor.step` in torch. Its state is the last steps and their count, or zeros."""

    def __init__(self, actor: DTActor) -> None:
        spec, length = actor.spec, actor.spec.max_seq_len
        others: Signature = {
            "state.obs": ((length, actor.flatten.size), np.float32),
            "state.actions": ((length, len(actor.coding.low)), np.float32),
            "state.steps": ((), np.int64),
        }
        if spec.return_conditioning:
            others["state.returns_to_go"] = ((length,), np.float32)
            others |= {"reward": ((), np.float32), "target_return": ((), np.float32)}
        super().__init__(actor, others)
        self.context_length = length
        self.network, self._coding = actor.network, actor.coding
        mean, deviation = actor.network.observation_mean, actor.network.observation_deviation
        self.statistics = (mean.numpy(), deviation.numpy())

    def act(self, obs: Any, others: dict[str, Tensor]) -> tuple[Tensor, ...]:
        earlier_obs, earlier_actions, steps = (
            others[f"state.{name}"] for name in ("obs", "actions", "steps")
        )
        t = steps[:, None] + torch.arange(1 - self.network.spec.max_seq_len, 1)
        returns = []
        if self.network.spec.return_conditioning:
            earlier, reward = others["state.returns_to_go"], others["reward"]
            target = others["target_return"]
            returns = [_shifted(earlier, torch.where(steps > 0, earlier[:, -1] - reward, target))]
        batch = {
            "obs": _shifted(earlier_obs, obs),
            "actions": self._encoded(_shifted(earlier_actions, earlier_actions[:, -1])),
            "returns_to_go": (returns[0] if returns else t.float())[..., None],
            "t": t,
            "attention_masks": (t >= 0).float(),
        }
        outputs = self.network(batch)["actions"][:, -1]
        if MASK in others:
            outputs = torch.where(others[MASK], outputs, ILLEGAL)
        action = self._decoded(outputs)
        actions = _shifted(earlier_actions, action)
        return *self.split_action(action), batch["obs"], actions, steps + 1, *returns

    def _encoded(self, actions: Tensor) -> Tensor:
        coding = self._coding
        if coding.is_discrete:
            return (actions[..., 0].long() - int(coding.low[0])).clamp(0, coding.size - 1)
        center, radius = map(float_tensor, coding.scaling)
        return (actions - center) / radius

    def _decoded(self, outputs: Tensor) -> Tensor:
        coding = self._coding
        if not coding.is_continuous:  # as `ActionCoding.choose`
            columns = []
            for column, first in enumerate(coding.first_outputs.tolist()):
                value = outputs[:, first]
                if column in coding.choices:
                    value = outputs[:, coding.choices[column]].argmax(1)
                columns.append((value > 0 if coding.is_bit[column] else value).float())
            outputs = torch.stack(columns, 1)
        center, radius, low, high = map(float_tensor, (*coding.scaling, coding.low, coding.high))
        return torch.minimum(torch.maximum(center + radius * outputs, low), high)


def _shifted(earlier: Tensor, newest: Tensor) -> Tensor:
    return torch.cat([earlier, newest[:, None]], 1)[:, 1:]


def _array(tensor: Tensor) -> Array:
    return np.array(tensor.numpy(force=True), order="C")


def _centered(tensor: Tensor) -> Tensor:
    """Subtract the mean from a layer's weights, so that later layer norms need not subtract it."""
    return tensor - tensor.mean(0)


def _fold_norm(
    norm: nn.LayerNorm, weight: Tensor, bias: Tensor | float = 0
) -> tuple[Tensor, Tensor]:
    """Fold a layer norm's gain and bias into the linear layer that follows it."""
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
    """Divide centred tokens by their standard deviation, which is all that a folded norm does."""
    variance = np.vecdot(centered, centered) / centered.shape[-1]
    normed: Array = centered * (1 / np.sqrt(variance + _NORM_EPSILON))[..., None]
    return normed


class _Block:
    def __init__(self, block: Block) -> None:
        proj, norm = block.projections(), block.attention_norm
        self._heads = block.heads
        self._key = None if proj.key is None else _Linear(*_fold_norm(norm, proj.key))
        self._value = None if proj.value is None else _Linear(*_fold_norm(norm, proj.value))
        query = (proj.query, proj.query_bias)
        out: tuple[Tensor, Tensor] = (proj.out, block.attention_out.bias)
        if proj.key is None:  # the keys and values are the normed tokens, with their gain and bias
            query = (proj.query * norm.weight[:, None], proj.query_bias * norm.weight)
            out = _fold_norm(norm, *out)
        self._query, self._out = _Linear(*_fold_norm(norm, *query)), _Linear(*map(_centered, out))
        # relu(h + b) = max(h, -b) + b, and that last b joins the next layer's bias.
        weight, bias = _fold_norm(block.mlp_norm, block.mlp_in.weight, block.mlp_in.bias)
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
    """Predicts the next action from a copy of the weights, without torch's cost per call.

    Each context gets its own matrix products, so its result is the same alone or in a batch.
    """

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
        self._needs_one_hot = bool(self._coding.choices) and not self._coding.is_discrete
        self._time = _array(network.embed_time.weight)
        self._gain, self._bias = _array(network.embed_norm.weight), _array(network.embed_norm.bias)
        self._blocks = [_Block(block) for block in network.blocks if isinstance(block, Block)]
        head = cast(nn.Linear, network.heads["actions"])
        self._head = _Linear(*_fold_norm(network.final_norm, head.weight, head.bias))
        order = np.arange(3 * self._spec.max_seq_len - 1)
        self._causal = np.where(order[:, None] >= order, np.float32(0), np.float32(-np.inf))

    def __call__(self, obs: Array, actions: Array, returns_to_go: Array, t: Array) -> Array:
        """Take the fields of a `Context`, with encoded actions. The last action is ignored."""
        actions = self._coding.one_hot(actions) if self._needs_one_hot else actions
        real_steps = (t >= 0).sum(1)
        counts = set(real_steps.tolist())
        outputs = np.empty((len(t), self._coding.size), np.float32)
        for count in counts:  # padding is cut off, which is faster than masking it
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
