"""A network's trunk: an encoder for each observation part, then an optional RNN."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from rollcast.nn.custom_encoder import CustomEncoder
from rollcast.nn.graph_attention import GraphEncoder
from rollcast.nn.inputs import SEQUENCES, Inputs
from rollcast.nn.layers import CNN, MLP, initialize
from rollcast.nn.recurrent import Recurrent
from rollcast.preprocessing.features import PREVIOUS, STATE, VECTOR
from rollcast.preprocessing.groups import Group
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.observations import flattener
from rollcast.preprocessing.spec import PolicySpec


class Encoded(NamedTuple):
    features: Tensor
    nodes: Tensor | None  # the features of the nodes that pointer actions choose
    next_state: Tensor | None  # the RNN's, if the rows were single steps and not sequences


class Trunk(nn.Module):
    def __init__(
        self,
        spec: PolicySpec,
        reader: ObservationReader,
        role: Literal["actor", "critic"] = "actor",
    ) -> None:
        """The `role` picks this trunk's group of the observation, and its part of the RNN state."""
        super().__init__()
        model, stack = spec.model, spec.frame_stack
        self.vector: MLP | None = None
        self.images, self.graphs = nn.ModuleDict(), nn.ModuleDict()
        self.group = group = Group(spec, reader, role)
        shapes = {VECTOR: (group.size,), **{k: i.shape for k, i in group.images.items()}}
        shapes = {key: (*rest, last * stack) for key, (*rest, last) in shapes.items() if last}
        self.custom = CustomEncoder(spec, shapes) if model.custom_encoder else None
        built_in = {} if self.custom else shapes
        for key, shape in built_in.items():
            if key == VECTOR:
                self.vector = MLP(shape[0], model.fcnet_hiddens, model.fcnet_activation)
            else:
                name = reader.images[key].name
                self.images[key] = CNN(shape, model, spec.standardize_images, name)
        for key, graph in reader.graphs.items():
            self.graphs[key] = GraphEncoder(graph, model)
        encoders: list[Any] = [self.vector, self.custom, *self.images.values()]
        self.features: int = (
            sum(encoder.features for encoder in encoders if encoder)
            + len(self.graphs) * model.graph_features
        )
        self.memory: Recurrent | None = None
        if model.is_recurrent:
            action = flattener(spec.action_space).size if model.lstm_use_prev_action else 0
            self.memory = Recurrent(self.features + action + model.lstm_use_prev_reward, model)
            self.features = self.memory.features
            size = self.memory.state_size
            self.own_state = slice(0, size) if role == "actor" else slice(size, 2 * size)
        for prefix, part in (("fcnet", self.vector), ("conv", self.images), ("lstm", self.memory)):
            initialize([part], model, prefix)
        self.has_numpy_forward = not (reader.places or self.custom)
        """Whether it has only an MLP and perhaps an RNN, so that it can also run in NumPy."""
        # Lets `forward` skip lookups of submodules, each of which costs as much as a small layer.
        self._only_reads_a_vector = self.has_numpy_forward and not model.is_recurrent

    def forward(self, inputs: Inputs) -> Encoded:
        vector, own = self.vector, self.group.vector_in(inputs.get(VECTOR))
        parts = [vector.forward(own)] if vector else []
        if self._only_reads_a_vector:
            return Encoded(parts[0], None, None)
        parts += [self.custom(inputs | {VECTOR: own})] if self.custom else []
        parts += [cnn(inputs[key]) for key, cnn in self.images.items()]
        nodes = None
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
