"""The recurrent network that predicts an episode's next step, with its encoder and its heads."""

import dataclasses
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rollcast.algorithms.dynamics.settings import DynamicsNetworkSettings
from rollcast.errors import InputError
from rollcast.nn.distributions import Bernoulli, Distribution, Gaussian, Joint, MultiCategorical
from rollcast.nn.inputs import to_inputs, to_tensor
from rollcast.nn.layers import MLP, orthogonal
from rollcast.nn.recurrent import gru_cell
from rollcast.nn.runtime import reproducible
from rollcast.nn.trunk import Trunk
from rollcast.preprocessing import spaces
from rollcast.preprocessing.action_spaces import action_parts
from rollcast.preprocessing.features import VECTOR, Features, index_features
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array, Space
from rollcast.preprocessing.spec import PolicySpec, check_same, layout

KIND = "dynamics"
_ROWS_AT_ONCE = 256
# Without a minimum scale, a constant feature would have an unbounded likelihood.
MIN_LOG_SCALE = -3.0
_SCALE_SPEED = 10.0  # at Adam's rate alone, a scale would need thousands of steps to fit


@dataclasses.dataclass(frozen=True)
class DynamicsSpec:
    reading: PolicySpec  # how observations are preprocessed, and the encoder's layers
    has_encoder: bool
    action_space: Space
    model: DynamicsNetworkSettings

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "DynamicsSpec":
        return cls(
            PolicySpec.from_dict(values["reading"]),
            values["has_encoder"],
            spaces.build(values["action_space"]),
            DynamicsNetworkSettings.parse(values["model"], "model"),
        )

    @classmethod
    def saved_in(cls, document: dict[str, Any]) -> "DynamicsSpec":
        if document["spec"].get("kind") != KIND:
            algorithm = document["trained_with"]["algorithm"]
            raise InputError(f"This is a policy that {algorithm} trained, not a dynamics model.")
        return cls.from_dict(document["spec"])

    def as_dict(self) -> dict[str, Any]:
        return {
            "kind": KIND,
            "reading": self.reading.as_dict(),
            "has_encoder": self.has_encoder,
            "action_space": spaces.describe(self.action_space),
            "model": self.model.as_dict(),
        }

    def check_fits(self, saved: "DynamicsSpec") -> None:
        check_same(self._comparable(), saved._comparable())
        self.reading.check_fits(saved.reading)

    def _comparable(self) -> dict[str, Any]:
        return {
            "encoder": self.has_encoder,
            "action_space": layout(self.action_space),
            **{f"model.{name}": value for name, value in self.model},
        }


class Embedding(nn.Module):
    """Turns observations into the flat vector that the model predicts. It is never trained."""

    normalizer: Tensor  # the `Actor.normalizer` of the saved policy that the trunk is from

    def __init__(self, spec: PolicySpec, has_encoder: bool) -> None:
        super().__init__()
        self._spec, self._read = spec, ObservationReader(spec)
        self._widths = {VECTOR: self._read.flatten.size}
        self._widths |= {key: image.shape[2] for key, image in self._read.images.items()}
        self.trunk = Trunk(spec, self._read).requires_grad_(False) if has_encoder else None
        self.register_buffer("normalizer", torch.ones(3, self._widths[VECTOR] * spec.frame_stack))
        continuous = self._read.flatten.continuous
        self.continuous: Array = np.ones(self.trunk.features, bool) if self.trunk else continuous

    @torch.no_grad()
    def forward(self, features: Features) -> Array:
        """Embed a policy's inputs. Of a frame stack, only the newest frames may be needed."""
        newest = {key: features[key] for key in self._read.graphs}
        for key, width in self._widths.items():
            unused = features[key].shape[-1] - width * self._spec.frame_stack
            newest[key] = features[key][..., unused:]
        if self.trunk is None:
            return np.asarray(newest[VECTOR])
        self.trunk.eval()
        parts = [np.zeros((0, len(self.continuous)), np.float32)]
        for start in range(0, len(newest[VECTOR]), _ROWS_AT_ONCE):
            rows = index_features(newest, slice(start, start + _ROWS_AT_ONCE))
            inputs = to_inputs(rows, self.normalizer.device)
            if self._spec.normalize_observations:
                mean, deviation, limit = self.normalizer
                inputs[VECTOR] = ((inputs[VECTOR] - mean) / deviation).clamp(-limit, limit)
            parts.append(self.trunk(inputs).features.numpy(force=True))
        return np.concatenate(parts)

    def embed_raw(self, observations: list[Any]) -> Array:
        """Embed an episode's observations from its first on, as the env gave them."""
        seen = [self._read(observation) for observation in observations]
        return self._embed_episode({key: np.array([each[key] for each in seen]) for key in seen[0]})

    def embed_flat(self, rows: Array) -> Array:
        """Embed an episode from a dataset, in which even images are columns of one vector."""
        return self._embed_episode(self._read.read_flat(rows))

    def _embed_episode(self, frames: Features) -> Array:
        steps = np.arange(len(frames[VECTOR]))
        earlier = [(steps - age).clip(0) for age in reversed(range(self._spec.frame_stack))]
        stacks = {
            k: np.concatenate([frames[k][rows] for rows in earlier], -1) for k in self._widths
        }
        return self.forward(frames | stacks)


def _bounded(log_scale: Tensor) -> Tensor:
    return MIN_LOG_SCALE + functional.softplus(log_scale - MIN_LOG_SCALE)


class Standardizer(nn.Module):
    """Standardises a quantity. One-hot features and constant ones are not rescaled."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, continuous: Array) -> None:
        super().__init__()
        self._continuous = continuous
        self.register_buffer("mean", torch.zeros(len(continuous)))
        self.register_buffer("deviation", torch.ones(len(continuous)))

    def set_stats(self, stats: RunningMeanStd) -> None:
        self.mean.copy_(torch.from_numpy(np.where(self._continuous, stats.mean, 0)))
        self.deviation.copy_(torch.from_numpy(deviation_of(stats, self._continuous)))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.deviation

    def gaussian(self, outputs: Tensor, columns: slice) -> Gaussian:
        """Turn a standardised mean and log-scale into a Gaussian in the quantity's units."""
        mean, log_scale = outputs.chunk(2, -1)
        center, unit = self.mean[columns], self.deviation[columns]
        return Gaussian(center + unit * mean, unit.log() + _bounded(log_scale))


def deviation_of(stats: RunningMeanStd, continuous: Array) -> Array:
    spread = np.sqrt(stats.variance)
    return np.where(continuous & (spread > 1e-6 * np.abs(stats.mean) + 1e-12), spread, 1)


class ActionCodec(nn.Module):
    """Encodes actions as rows of floats (a Box's values, bits or indices), and predicts them."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        self._parts = action_parts(space)
        self._starts = np.concatenate([part.starts for part in self._parts])
        self._widths = [part.width for part in self._parts]
        self.columns = sum(self._widths)
        self.inputs = sum(sum(part.sizes) or part.width for part in self._parts)
        self._output_sizes = [
            sum(part.sizes) or part.width * (1 + part.is_continuous) for part in self._parts
        ]
        self.outputs = sum(self._output_sizes)
        self.scale = Standardizer(np.repeat([p.is_continuous for p in self._parts], self._widths))

    def encode(self, env_actions: Array) -> Array:
        return np.asarray(env_actions.reshape(-1, self.columns) - self._starts, np.float32)

    def forward(self, actions: Tensor) -> Tensor:
        inputs = []
        standardized = self.scale.forward(actions).split(self._widths, -1)  # indices do not change
        for part, own in zip(self._parts, standardized, strict=True):
            if part.sizes:
                choices = zip(own.long().unbind(-1), part.sizes, strict=True)
                inputs += [functional.one_hot(*choice).float() for choice in choices]
            else:
                inputs.append(own)
        return torch.cat(inputs, -1)

    def distribution(self, outputs: Tensor) -> Distribution:
        parts: list[Distribution] = []
        for part, own in zip(self._parts, outputs.split(self._output_sizes, -1), strict=True):
            if part.is_continuous:
                parts.append(self.scale.gaussian(own, part.columns))
            else:
                parts.append(MultiCategorical(own, part.sizes) if part.sizes else Bernoulli(own))
        return Joint(parts, self._widths) if len(parts) > 1 else parts[0]


class GaussianMixture:
    """A distribution over one number a row: p(x) = Σ softmax(logits)ₖ N(x; meanₖ, scaleₖ²)."""

    def __init__(self, logits: Tensor, means: Tensor, log_scales: Tensor) -> None:
        self._log_weights, self._means = logits.log_softmax(-1), means
        self._components = Gaussian(means.unsqueeze(-1), log_scales.unsqueeze(-1))

    def log_prob(self, values: Tensor) -> Tensor:
        return (self._log_weights + self._components.log_prob(values[:, None, None])).logsumexp(-1)

    @property
    def mean(self) -> Tensor:
        return (self._log_weights.exp() * self._means).sum(-1)


class Prediction(NamedTuple):
    """The distributions have one row for each step of each sequence, in [time, sequence] order."""

    observation: Gaussian
    action: Distribution
    reward: GaussianMixture
    hidden: Tensor  # after the last step


class DynamicsNetwork(nn.Module):
    """Predicts the next observation, the next action and the reward, in their original units."""

    def __init__(self, spec: DynamicsSpec, seed: int = 0) -> None:
        super().__init__()
        self.spec, model = spec, spec.model
        with reproducible(seed):
            self.embedding = Embedding(spec.reading, spec.has_encoder)
            self.actions = ActionCodec(spec.action_space)
            continuous = self.embedding.continuous
            self.features = len(continuous)
            self.before = MLP(self.features + self.actions.inputs, model.fcnet_hiddens, "silu")
            self.rnn = nn.GRU(self.before.features, model.cell_size)
            self.after = MLP(self.before.features + model.cell_size, model.fcnet_hiddens, "silu")
            reward = 3 * model.reward_components
            self._splits = [self.features, self.actions.outputs, reward]
            self.heads = orthogonal(nn.Linear(self.after.features, sum(self._splits)), 0.01)
            with torch.no_grad():  # components that start alike would stay alike
                means = self.heads.bias[-reward:].chunk(3)[1]
                means.copy_(torch.linspace(-1, 1, len(means) + 2)[1:-1])
        # One scale for all states: a state-dependent one would widen on rare states, not fit them.
        is_learned = model.obs_scale == "learned"
        self.obs_scale = nn.Parameter(torch.zeros(self.features)) if is_learned else None
        self.obs, self.change = Standardizer(continuous), Standardizer(continuous)
        self.reward = Standardizer(np.ones(1, bool))

    @property
    def scales(self) -> dict[str, Standardizer]:
        actions = self.actions.scale
        return {"obs": self.obs, "change": self.change, "rewards": self.reward, "actions": actions}

    def forward(self, obs: Tensor, actions: Tensor, hidden: Tensor) -> Prediction:
        """`obs` and `actions` are [time, sequence, ...], and `hidden` is from before the first."""
        x = self._inputs(obs, actions)
        states = self._run_gru(x, hidden)
        outputs = self.heads(self.after(torch.cat([x, states], -1))).flatten(0, 1)
        obs_outputs, action_outputs, reward_outputs = outputs.split(self._splits, -1)
        logits, means, log_scales = reward_outputs.chunk(3, -1)
        center, unit = self.reward.mean, self.reward.deviation
        reward = GaussianMixture(logits, center + unit * means, unit.log() + _bounded(log_scales))
        observation = self._observation(obs.flatten(0, 1), obs_outputs)
        action = self.actions.distribution(action_outputs)
        return Prediction(observation, action, reward, states[-1])

    def step(self, obs: Tensor, actions: Tensor, hidden: Tensor) -> Prediction:
        """Predict one step from each row."""
        return self.forward(obs[None], actions[None], hidden)

    @torch.no_grad()
    def hidden_states(
        self, obs: Tensor, actions: Tensor, starts: Array, initial: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the hidden state before each row, and after each sequence.

        The sequences begin at the rows `starts`. They advance together, without padding.
        """
        x, weights = self._inputs(obs, actions), list(self.rnn.parameters())
        lengths = np.diff(starts, append=len(x))
        order = np.argsort(-lengths, kind="stable")
        longest_first, firsts = self.tensor(order), self.tensor(starts[order])
        states, before = initial[longest_first], x.new_empty(len(x), initial.shape[1])
        running = len(starts) - np.bincount(lengths).cumsum()[:-1]
        for step, count in enumerate(running.tolist()):
            rows = firsts[:count] + step
            before[rows] = states[:count]
            states[:count] = gru_cell(x[rows], states[:count], weights, torch)
        return before, torch.empty_like(states).index_copy_(0, longest_first, states)

    def initial_hidden(self, count: int) -> Tensor:
        return self.heads.weight.new_zeros(count, self.spec.model.cell_size)

    def tensor(self, array: Array) -> Tensor:
        return to_tensor(array, self.heads.weight.device)

    def _run_gru(self, x: Tensor, hidden: Tensor) -> Tensor:
        if isinstance(x.shape[1], int):
            return cast(Tensor, self.rnn(x, hidden[None])[0])
        # The step is being traced, and torch's GRU would make the number of sequences a constant.
        states, weights = [hidden], list(self.rnn.parameters())
        for step in x.unbind():
            states.append(gru_cell(step, states[-1], weights, torch))
        return torch.stack(states[1:])

    def _inputs(self, obs: Tensor, actions: Tensor) -> Tensor:
        return self.before.forward(torch.cat([self.obs(obs), self.actions(actions)], -1))

    def _observation(self, obs: Tensor, outputs: Tensor) -> Gaussian:
        """The outputs are the change in the observation, in standard deviations of a change."""
        unit, fixed = self.change.deviation, self.spec.model.obs_scale
        if self.obs_scale is None:
            return Gaussian(obs + unit * outputs, (float(fixed) * self.obs.deviation).log())
        return Gaussian(obs + unit * outputs, unit.log() + _bounded(_SCALE_SPEED * self.obs_scale))
