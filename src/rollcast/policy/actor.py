"""The one definition of "raw observation in, env action out".

Runners, evaluation and `Policy` all go flatten -> normalize -> outputs -> head through this.
"""

from collections.abc import Callable

import numpy as np
import torch

from rollcast.errors import InputError
from rollcast.policy.moments import Moments
from rollcast.policy.networks import ActorCritic
from rollcast.policy.observations import flattener
from rollcast.policy.spaces import Array
from rollcast.policy.spec import PolicySpec

Forward = Callable[[Array], Array]

_NUMPY_ACTIVATIONS: dict[str, Forward] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "silu": lambda x: 0.5 * x * (1 + np.tanh(0.5 * x)),  # x * sigmoid(x), which cannot overflow
    "linear": lambda x: x,
}
_NUMPY_ACTIVATIONS["swish"] = _NUMPY_ACTIVATIONS["silu"]


def torch_forward(network: ActorCritic) -> Forward:
    device = network.head.linear.weight.device

    def forward(obs: Array) -> Array:
        with torch.no_grad():
            return network.actor_outputs(torch.from_numpy(obs).to(device)).cpu().numpy()

    return forward


def numpy_forward(network: ActorCritic) -> Forward:
    """`torch_forward` without torch's cost per call. It reads the live weights through views."""
    linears = [m for m in network.trunk.layers if isinstance(m, torch.nn.Linear)]
    *hidden, (last_weight, last_bias) = [
        (layer.weight.detach().numpy().T, layer.bias.detach().numpy())
        for layer in (*linears, network.head.linear)
    ]
    activation = _NUMPY_ACTIVATIONS[network.trunk.activation]

    def forward(x: Array) -> Array:
        for weight, bias in hidden:
            x = x.dot(weight)
            x += bias
            x = activation(x)
        outputs: Array = x.dot(last_weight)
        outputs += last_bias
        return outputs

    return forward


class Actor:
    def __init__(self, spec: PolicySpec, network: ActorCritic) -> None:
        self.spec, self.network, self.head = spec, network, network.head
        self.flatten = flattener(spec.observation_space)
        if spec.normalize_observations and not self.flatten.continuous.any():
            raise InputError(
                "`normalize_observations` has no effect on the observation space "
                f"{spec.observation_space}: it holds no Box."
            )
        on_cpu = network.head.linear.weight.device.type == "cpu"
        self.outputs = numpy_forward(network) if on_cpu else torch_forward(network)
        self.set_moments(Moments.empty((self.flatten.size,)))

    def set_moments(self, moments: Moments) -> None:
        """Set the statistics of `normalize`. Acting never changes them."""
        continuous = self.flatten.continuous
        self.moments = moments
        mean = np.where(continuous, moments.mean, 0)
        deviation = np.where(continuous, moments.deviation, 1)
        limit = np.where(continuous, self.spec.observation_clip or np.inf, 1)
        self.normalizer = [array.astype(np.float32) for array in (mean, deviation, limit)]

    def normalize(self, flat: Array) -> Array:
        if not self.spec.normalize_observations:
            return flat
        mean, deviation, limit = self.normalizer
        return np.asarray(np.minimum(np.maximum((flat - mean) / deviation, -limit), limit))

    def __reduce__(self) -> tuple[object, ...]:
        # A copy needs views of its own weights, not copies of this one's views.
        return _rebuild, (self.spec, self.network, self.moments)


def _rebuild(spec: PolicySpec, network: ActorCritic, moments: Moments) -> Actor:
    actor = Actor(spec, network)
    actor.set_moments(moments)
    return actor
