"""The recurrent network that predicts an episode's next step."""

from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from rollcast.algorithms.dynamics.embedding import Embedding
from rollcast.algorithms.dynamics.heads import ActionKind, GaussianMixture, Scale, bounded
from rollcast.algorithms.dynamics.spec import DynamicsSpec
from rollcast.nn.distributions import Distribution, Gaussian
from rollcast.nn.inputs import to_tensor
from rollcast.nn.layers import MLP, orthogonal
from rollcast.nn.recurrent import gru_cell
from rollcast.nn.runtime import reproducible
from rollcast.preprocessing.spaces import Array

_SCALE_SPEED = 10.0  # at Adam's rate alone, a scale would need thousands of steps to fit


class Prediction(NamedTuple):
    """The distributions have one row for each step of each sequence, in [time, sequence] order."""

    observation: Gaussian
    action: Distribution
    reward: GaussianMixture
    hidden: Tensor  # after the last step


class DynamicsNetwork(nn.Module):
    """Takes embedded observations and coded actions, and predicts in their own units."""

    def __init__(self, spec: DynamicsSpec, seed: int = 0) -> None:
        super().__init__()
        self.spec, model = spec, spec.model
        with reproducible(seed):
            self.embedding = Embedding(spec.reading, spec.has_encoder)
            self.actions = ActionKind(spec.action_space)
            self.features = len(continuous := self.embedding.continuous)
            self.before = MLP(self.features + self.actions.inputs, model.fcnet_hiddens, "silu")
            self.rnn = nn.GRU(self.before.features, model.cell_size)
            self.after = MLP(self.before.features + model.cell_size, model.fcnet_hiddens, "silu")
            reward = 3 * model.reward_components
            self._splits = [self.features, self.actions.outputs, reward]
            self.heads = orthogonal(nn.Linear(self.after.features, sum(self._splits)), 0.01)
            with torch.no_grad():  # components that start alike would stay alike
                means = self.heads.bias[-reward:].chunk(3)[1]
                means.copy_(torch.linspace(-1, 1, len(means) + 2)[1:-1])
        # The same in every state: one that varied would give up on the rare ones, by widening.
        is_learned = model.obs_scale == "learned"
        self.obs_scale = nn.Parameter(torch.zeros(self.features)) if is_learned else None
        self.obs, self.change = Scale(continuous), Scale(continuous)
        self.reward = Scale(np.ones(1, bool))

    @property
    def scales(self) -> dict[str, Scale]:
        own = {"obs": self.obs, "change": self.change, "rewards": self.reward}
        return own | {"actions": self.actions.scale}

    def forward(self, obs: Tensor, actions: Tensor, hidden: Tensor) -> Prediction:
        """`obs` and `actions` are [time, sequence, ...], and `hidden` is from before the first."""
        x = self._inputs(obs, actions)
        states = self._recur(x, hidden)
        outputs = self.heads(self.after(torch.cat([x, states], -1))).flatten(0, 1)
        of_obs, of_action, of_reward = outputs.split(self._splits, -1)
        logits, means, log_scales = of_reward.chunk(3, -1)
        center, unit = self.reward.mean, self.reward.deviation
        reward = GaussianMixture(logits, center + unit * means, unit.log() + bounded(log_scales))
        observation = self._observation(obs.flatten(0, 1), of_obs)
        return Prediction(observation, self.actions.distribution(of_action), reward, states[-1])

    def step(self, obs: Tensor, actions: Tensor, hidden: Tensor) -> Prediction:
        """One step from each row."""
        return self.forward(obs[None], actions[None], hidden)

    @torch.no_grad()
    def hidden_states(
        self, obs: Tensor, actions: Tensor, starts: Array, initial: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The state before each row, and after each of the sequences that begin at `starts`.

        All sequences advance together, and none is padded.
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

    def blank(self, count: int) -> Tensor:
        """The hidden state before an episode."""
        return self.heads.weight.new_zeros(count, self.spec.model.cell_size)

    def tensor(self, array: Array) -> Tensor:
        return to_tensor(array, self.heads.weight.device)

    def _recur(self, x: Tensor, hidden: Tensor) -> Tensor:
        if isinstance(x.shape[1], int):
            return cast(Tensor, self.rnn(x, hidden[None])[0])
        # While being compiled: torch's GRU would fix the number of sequences.
        states, weights = [hidden], list(self.rnn.parameters())
        for step in x.unbind():
            states.append(gru_cell(step, states[-1], weights, torch))
        return torch.stack(states[1:])

    def _inputs(self, obs: Tensor, actions: Tensor) -> Tensor:
        return self.before.forward(torch.cat([self.obs(obs), self.actions(actions)], -1))

    def _observation(self, obs: Tensor, outputs: Tensor) -> Gaussian:
        """The network gives the change, in units of a usual change."""
        unit, fixed = self.change.deviation, self.spec.model.obs_scale
        if self.obs_scale is None:
            return Gaussian(obs + unit * outputs, (float(fixed) * self.obs.deviation).log())
        return Gaussian(obs + unit * outputs, unit.log() + bounded(_SCALE_SPEED * self.obs_scale))
