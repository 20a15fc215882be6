"""The actor-critic network."""

import itertools
import math
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollcast.policy.distributions import Distribution
from rollcast.policy.heads import action_head
from rollcast.policy.observations import flattener
from rollcast.policy.runtime import reproducible
from rollcast.policy.spec import PolicySpec
from rollcast.settings.sections import ModelSettings

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "elu": functional.elu,
    "silu": functional.silu,
    "swish": functional.silu,
    "linear": torch.positive,
}


def _dense(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class MLP(nn.Module):
    def __init__(self, inputs: int, model: ModelSettings) -> None:
        super().__init__()
        widths = [inputs, *model.fcnet_hiddens]
        self.layers = nn.ModuleList(_dense(*io, math.sqrt(2)) for io in itertools.pairwise(widths))
        self.activation = model.fcnet_activation
        self.features = widths[-1]

    def forward(self, x: Tensor) -> Tensor:
        activation = _ACTIVATIONS[self.activation]
        for layer in self.layers:
            x = activation(layer(x))
        return x


class ActorCritic(nn.Module):
    """Takes flattened, normalised observations, one per row."""

    def __init__(self, spec: PolicySpec, seed: int = 0) -> None:
        super().__init__()
        inputs = flattener(spec.observation_space).size
        with reproducible(seed):
            self.trunk = MLP(inputs, spec.model)
            self.critic_trunk = None if spec.model.vf_share_layers else MLP(inputs, spec.model)
            features = self.trunk.features
            self.head = action_head(features, spec.action_space, spec.model, spec.normalize_actions)
            self.value_head = _dense(features, 1, gain=1.0)

    def forward(self, obs: Tensor) -> tuple[Distribution, Tensor]:
        """The action distribution and the value of each row."""
        features = self.trunk(obs)
        critic_features = features if self.critic_trunk is None else self.critic_trunk(obs)
        distribution = self.head.distribution(self.head.linear(features))
        return distribution, self.value_head(critic_features).squeeze(-1)

    def actor_outputs(self, obs: Tensor) -> Tensor:
        return cast(Tensor, self.head.linear(self.trunk(obs)))

    def values(self, obs: Tensor) -> Tensor:
        trunk = self.trunk if self.critic_trunk is None else self.critic_trunk
        return cast(Tensor, self.value_head(trunk(obs)).squeeze(-1))
