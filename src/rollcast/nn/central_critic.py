"""The layers through which a critic sees the whole env (Yu et al. 2022, arXiv:2103.01955)."""

import torch
from torch import Tensor, nn

from rollcast.nn.inputs import Inputs
from rollcast.nn.layers import CNN, MLP, initialize
from rollcast.preprocessing.features import GLOBAL, VECTOR
from rollcast.preprocessing.spec import PolicySpec


class CentralCritic(nn.Module):
    """Joins the features of an agent's own observations with the global state.

    It comes after any RNN, so that the hidden state, and with it acting, never needs that state.
    """

    def __init__(self, spec: PolicySpec, own_features: int) -> None:
        super().__init__()
        model, shapes = spec.model, dict(spec.global_state or {})
        (width,) = shapes.pop(VECTOR)
        self.images = nn.ModuleDict(
            {k: CNN(shape, model, spec.standardize_images, "state") for k, shape in shapes.items()}
        )
        width += sum(cnn.features for cnn in self.images.values() if isinstance(cnn, CNN))
        self.layers = MLP(own_features + width, model.fcnet_hiddens, model.fcnet_activation)
        self.features = self.layers.features
        initialize([self.layers], model, "fcnet")
        initialize([self.images], model, "conv")

    def forward(self, own_features: Tensor, inputs: Inputs) -> Tensor:
        images = [cnn(inputs[GLOBAL + key]) for key, cnn in self.images.items()]
        return self.layers.forward(torch.cat([own_features, inputs[GLOBAL + VECTOR], *images], 1))
