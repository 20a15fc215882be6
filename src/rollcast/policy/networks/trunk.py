"""An encoder for each part of the observation, side by side, and then the memory."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rollcast.policy.features import PREVIOUS, STATE, VECTOR
from rollcast.policy.inputs import SEQUENCES, Inputs
from rollcast.policy.networks.attention import GraphEncoder
from rollcast.policy.networks.layers import CNN, MLP
from rollcast.policy.networks.recurrent import Recurrent
from rollcast.policy.observations import flattener
from rollcast.policy.reading import Reader
from rollcast.policy.spec import PolicySpec


class Encoded(NamedTuple):
    features: Tensor
    nodes: Tensor | None  # those of the pointer actions
    next_state: Tensor | None  # after single steps, not after sequences


class Trunk(nn.Module):
    def __init__(self, spec: PolicySpec, reader: Reader, index: int) -> None:
        """`index` says which part of the policy's state is this trunk's."""
        super().__init__()
        model, stack = spec.model, spec.frame_stack
        self.vector: MLP | None = None
        if size := reader.flatten.size * stack:
            self.vector = MLP(size, model.fcnet_hiddens, model.fcnet_activation)
        self.images, self.graphs = nn.ModuleDict(), nn.ModuleDict()
        for key, image in reader.images.items():
            shape = (*image.shape[:2], image.shape[2] * stack)
            self.images[key] = CNN(shape, model, spec.standardize_images, image.name)
        for key, graph in reader.graphs.items():
            self.graphs[key] = GraphEncoder(graph, model)
        self.features: int = (
            (self.vector.features if self.vector else 0)
            + len(self.images) * model.conv_features
            + len(self.graphs) * model.graph_features
        )
        self.memory: Recurrent | None = None
        if model.is_recurrent:
            action = flattener(spec.action_space).size if model.lstm_use_prev_action else 0
            self.memory = Recurrent(self.features + action + model.lstm_use_prev_reward, model)
            self.features, size = self.memory.features, self.memory.state_size
            self.own_state = slice(index * size, (index + 1) * size)
        # Looking a submodule up costs as much as a small layer's arithmetic.
        self._only_reads_a_vector = not (reader.places or model.is_recurrent)

    def forward(self, inputs: Inputs) -> Encoded:
        vector = self.vector
        parts, nodes = [vector.forward(inputs[VECTOR])] if vector else [], None
        if self._only_reads_a_vector:
            return Encoded(parts[0], None, None)
        parts += [cnn(inputs[key]) for key, cnn in self.images.items()]
        for key, encoder in self.graphs.items():
            readout, nodes = encoder(inputs[key])
            parts.append(readout)
        parts += [inputs[PREVIOUS]] if PREVIOUS in inputs else []
        x = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        if self.memory is None:
            return Encoded(x, nodes, None)
        state = inputs[STATE][:, self.own_state]
        if SEQUENCES in inputs:
            return Encoded(self.memory(x, state, inputs[SEQUENCES]), nodes, None)
        state = self.memory.step(x, state)
        return Encoded(state[:, : self.features], nodes, state)
