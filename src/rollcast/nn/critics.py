"""The critics of off-policy algorithms. Twins have their weights stacked, and run in one pass."""

import itertools
import math

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from rollcast.errors import InputError
from rollcast.nn.inputs import Inputs
from rollcast.nn.layers import ACTIVATIONS
from rollcast.nn.precision import in_bf16
from rollcast.nn.trunk import Trunk
from rollcast.preprocessing.action_spaces import is_float_box
from rollcast.preprocessing.actions import ActionCoding
from rollcast.preprocessing.features import VECTOR
from rollcast.preprocessing.groups import Group
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.spaces import Space
from rollcast.preprocessing.spec import PolicySpec
from rollcast.settings.model import QModelSettings


class StackedLinear(nn.Module):
    """`count` independent linear layers, from [count, rows, inputs] to [count, rows, outputs]."""

    def __init__(self, count: int, inputs: int, outputs: int, layer_norm: bool = False) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(count, inputs, outputs))
        nn.init.uniform_(self.weight, -bound, bound)  # once it is known to fit in memory
        self.bias = nn.Parameter(torch.empty(count, 1, outputs).uniform_(-bound, bound))
        self.scale = nn.Parameter(torch.ones(count, 1, outputs)) if layer_norm else None
        self.shift = nn.Parameter(torch.zeros(count, 1, outputs)) if layer_norm else None

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.shape[-1] == 1:  # a matrix product with one column is slow on a CPU
            return (x * self.weight.mT).sum(-1, keepdim=True) + self.bias
        x = torch.bmm(x, self.weight) + self.bias
        if self.scale is None or self.shift is None:
            return x
        return torch.addcmul(self.shift, functional.layer_norm(x, x.shape[-1:]), self.scale)


class _Critics(nn.Module):
    """MLPs on an observation's vector, or on one encoder of their own if a vector is not all."""

    def __init__(
        self, spec: PolicySpec, model: QModelSettings, count: int, inputs: int, outputs: int
    ) -> None:
        super().__init__()
        reader = ObservationReader(spec)
        self._group = group = Group(spec, reader, "critic")
        has_encoder = group.images or reader.graphs or spec.model.custom_encoder
        self.trunk = Trunk(spec, reader, "critic") if has_encoder else None
        features = self.trunk.features if self.trunk else group.size * spec.frame_stack
        sizes = [features + inputs, *model.fcnet_hiddens]
        self.layers = nn.ModuleList(
            StackedLinear(count, *pair, model.fcnet_use_layernorm)
            for pair in itertools.pairwise(sizes)
        )
        self.output = StackedLinear(count, sizes[-1], outputs)
        self._count, self._activation = count, model.fcnet_activation

    def _outputs(self, obs: Inputs, actions: Tensor | None = None) -> Tensor:
        x = self.trunk(obs).features if self.trunk else self._group.vector_in(obs[VECTOR])
        x = x if actions is None else torch.cat([x, actions], 1)
        x = x.expand(self._count, -1, -1)
        with in_bf16(x):
            for layer in self.layers:
                x = ACTIVATIONS[self._activation](layer(x))
        outputs: Tensor = self.output(x)
        return outputs


class QNetworks(_Critics):
    """`count` Q-functions for a Box or a Discrete action space, which return [count, rows]."""

    def __init__(
        self, spec: PolicySpec, model: QModelSettings | None = None, count: int = 2
    ) -> None:
        space, coding = spec.action_space, ActionCoding(spec.action_space, spec.normalize_actions)
        if not self.can_take(space):
            raise InputError(
                f"A Q-function needs a Discrete action space or a Box of floats, not {space}."
            )
        sizes = (0, coding.size) if coding.is_discrete else (coding.size, 1)
        super().__init__(spec, model or QModelSettings(), count, *sizes)
        self.is_discrete = coding.is_discrete

    @staticmethod
    def can_take(space: Space) -> bool:
        return isinstance(space, spaces.Discrete) or is_float_box(space)

    def forward(self, obs: Inputs, actions: Tensor) -> Tensor:
        if not self.is_discrete:
            return self._outputs(obs, actions).squeeze(-1)
        chosen = actions.expand(self._count, -1).unsqueeze(-1)
        return self.of_all_actions(obs).gather(-1, chosen).squeeze(-1)

    def of_all_actions(self, obs: Inputs) -> Tensor:
        """Return [count, rows, actions], for a Discrete space."""
        return self._outputs(obs)


class OneHotQNetworks(_Critics):
    """Like `QNetworks`, for any action space. They take choices one-hot, so an action can be
    valued, but not improved by its gradient."""

    def __init__(self, spec: PolicySpec, model: QModelSettings, count: int) -> None:
        coding = ActionCoding(spec.action_space, spec.normalize_actions)
        super().__init__(spec, model, count, coding.size, 1)
        self._sizes = {column: own.stop - own.start for column, own in coding.choices.items()}

    def forward(self, obs: Inputs, actions: Tensor) -> Tensor:
        entries = list(actions.split(1, 1))
        for column, size in self._sizes.items():
            entries[column] = (entries[column] == torch.arange(size, device=actions.device)).float()
        return self._outputs(obs, torch.cat(entries, 1)).squeeze(-1)


class ValueNetwork(_Critics):
    """Returns one value for each row."""

    def __init__(self, spec: PolicySpec, model: QModelSettings) -> None:
        super().__init__(spec, model, count=1, inputs=0, outputs=1)

    def forward(self, obs: Inputs) -> Tensor:
        return self._outputs(obs).flatten()
