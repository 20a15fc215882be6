"""Runs `ActorCritic.act` on NumPy arrays: in NumPy for small networks, otherwise in torch."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import nn

from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.inputs import to_inputs
from rollcast.nn.layers import MLP
from rollcast.nn.trunk import Trunk
from rollcast.preprocessing.features import MASK, PREVIOUS, STATE, VECTOR, Features
from rollcast.preprocessing.masks import ILLEGAL
from rollcast.preprocessing.spaces import Array

Act = Callable[[Features], tuple[Array, Array | None]]
_Layers = Callable[[Array], Array]

_ACTIVATIONS: dict[str, _Layers] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "silu": lambda x: 0.5 * x * (1 + np.tanh(0.5 * x)),  # x * sigmoid(x), which cannot overflow
    "linear": lambda x: x,
}
_ACTIVATIONS["swish"] = _ACTIVATIONS["silu"]


def fastest_act(network: ActorCritic) -> Act:
    is_on_cpu = network.device.type == "cpu"
    return (
        numpy_act(network) if network.trunk.has_numpy_forward and is_on_cpu else torch_act(network)
    )


def torch_act(network: ActorCritic) -> Act:
    device = network.device

    def act(features: Features) -> tuple[Array, Array | None]:
        with torch.no_grad():
            outputs, state = network.act(to_inputs(features, device))
        return outputs.cpu().numpy(), None if state is None else state.cpu().numpy()

    return act


def numpy_act(network: ActorCritic) -> Act:
    """Like `torch_act`, without torch's cost per call. It reads the live weights through views."""
    trunks = [trunk for trunk in (network.trunk, network.critic_trunk) if trunk]
    recurrent = [_recurrent(trunk) for trunk in trunks if trunk.memory]
    before = _layers(network.actor_layers, None if recurrent else network.trunk.vector)
    weight, bias = _views(network.head.linear)
    width, own_columns = network.trunk.features, network.trunk.group.vector_in

    def act(features: Features) -> tuple[Array, Array | None]:
        x, state = own_columns(features[VECTOR]), None
        if recurrent:
            state = np.concatenate([step(features) for step in recurrent], axis=1)
            x = state[:, :width]
        outputs = before(x).dot(weight.T)
        outputs += bias
        return _masked(outputs, features), state

    return act


def can_stack(network: ActorCritic) -> bool:
    trunk = network.trunk
    return trunk.has_numpy_forward and not trunk.memory and network.device.type == "cpu"


def stacked_act(networks: Sequence[ActorCritic]) -> Act:
    """Like `numpy_act` for several dense networks, each with equally many rows in turn.

    It copies the weights. Each row gets the bits that it would get in a batch of one.
    """
    layers = []
    for same in zip(*map(_dense_layers, networks), strict=True):
        weights, biases = map(np.array, zip(*(_views(linear) for linear, _ in same), strict=True))
        layers.append((weights.mT[:, None], biases[:, None, None], _ACTIVATIONS[same[0][1]]))
    own_columns = networks[0].trunk.group.vector_in

    def act(features: Features) -> tuple[Array, None]:
        rows = own_columns(features[VECTOR])
        x = np.ascontiguousarray(rows).reshape(len(networks), -1, 1, rows.shape[1])
        for weights, biases, activation in layers:
            x = x @ weights
            x += biases
            x = activation(x)
        return _masked(x.reshape(len(rows), -1), features), None

    return act


def _dense_layers(network: ActorCritic) -> list[tuple[nn.Module, str]]:
    mlps = filter(None, (network.trunk.vector, network.actor_layers))
    hidden = [(linear, mlp.activation) for mlp in mlps for linear in mlp.layers]
    return [*hidden, (network.head.linear, "linear")]


def _masked(outputs: Array, features: Features) -> Array:
    return np.where(features[MASK], outputs, ILLEGAL) if MASK in features else outputs


def _recurrent(trunk: Trunk) -> Callable[[Features], Array]:
    assert trunk.memory
    encode, cell, weights = _layers(trunk.vector), trunk.memory.cell, _views(trunk.memory.rnn)

    def step(features: Features) -> Array:
        x = encode(trunk.group.vector_in(features[VECTOR]))
        if PREVIOUS in features:
            x = np.concatenate([x, features[PREVIOUS]], axis=1)
        state: Array = cell(x, features[STATE][:, trunk.own_state], weights, np)
        return state

    return step


def _layers(outer: MLP | None, inner: MLP | None = None) -> _Layers:
    layers = [
        (weight.T, bias, _ACTIVATIONS[mlp.activation])
        for mlp in (inner, outer)
        if mlp
        for weight, bias in map(_views, mlp.layers)
    ]

    def forward(x: Array) -> Array:
        for weight, bias, activation in layers:
            x = x.dot(weight)
            x += bias
            x = activation(x)
        return x

    return forward


def _views(module: nn.Module) -> list[Array]:
    return [parameter.detach().numpy() for parameter in module.parameters()]
