"""An encoder of your own. Train with it by `rollcast train examples/fourier.yaml`."""

import torch
from torch import nn


class FourierEncoder(nn.Module):
    """Sines and cosines of learned frequencies, and then a dense layer."""

    def __init__(self, shapes, frequencies=32, features=64):
        super().__init__()
        (inputs,) = shapes["vector"]
        self.phases = nn.Linear(inputs, frequencies)
        self.dense = nn.Linear(2 * frequencies, features)

    def forward(self, obs):
        phases = self.phases(obs["vector"])
        return self.dense(torch.cat([phases.sin(), phases.cos()], 1)).tanh()
