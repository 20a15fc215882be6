"""An LSTM or a GRU: over whole sequences for learning, and one step at a time for acting."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rollcast.nn.inputs import Sequences
from rollcast.settings.model import ModelSettings


class Recurrent(nn.Module):
    """Its state is one row: the output and, for an LSTM, then the cell."""

    def __init__(self, inputs: int, model: ModelSettings) -> None:
        super().__init__()
        self.features = size = model.lstm_cell_size
        self.rnn: nn.RNNBase = (nn.LSTM if model.use_lstm else nn.GRU)(inputs, size)
        self.state_size = 2 * size if model.use_lstm else size
        self.cell = lstm_cell if model.use_lstm else gru_cell
        for weight in self.rnn.parameters():
            nn.init.orthogonal_(weight) if weight.ndim > 1 else nn.init.zeros_(weight)

    def step(self, x: Tensor, state: Tensor) -> Tensor:
        next_state: Tensor = self.cell(x, state, list(self.rnn.parameters()), torch)
        return next_state

    def forward(self, x: Tensor, states: Tensor, sequences: Sequences) -> Tensor:
        """Each sequence starts from the state of its first row. Padding follows its last."""
        count = len(sequences.firsts)
        padded = x.new_zeros(sequences.length * count, x.shape[1]).index_copy(0, sequences.slots, x)
        first = states.index_select(0, sequences.firsts)[None].split(self.features, -1)
        start = tuple(part.contiguous() for part in first)
        outputs: Tensor = self.rnn(
            padded.view(sequences.length, count, -1), start if len(start) > 1 else start[0]
        )[0]
        return outputs.flatten(0, 1).index_select(0, sequences.slots)


def lstm_cell(x: Any, state: Any, weights: Sequence[Any], xp: Any) -> Any:
    """One step of `nn.LSTM`. `xp` is NumPy or torch."""
    input_weight, own_weight, input_bias, own_bias = weights
    n = own_weight.shape[1]
    gates = x @ input_weight.T + state[:, :n] @ own_weight.T + (input_bias + own_bias)
    opened = _sigmoid(gates, xp)
    cell = opened[:, n : 2 * n] * state[:, n:] + opened[:, :n] * xp.tanh(gates[:, 2 * n : 3 * n])
    return xp.concatenate([opened[:, 3 * n :] * xp.tanh(cell), cell], axis=1)


def gru_cell(x: Any, state: Any, weights: Sequence[Any], xp: Any) -> Any:
    """One step of `nn.GRU`."""
    input_weight, own_weight, input_bias, own_bias = weights
    n = own_weight.shape[1]
    given, own = x @ input_weight.T + input_bias, state @ own_weight.T + own_bias
    opened = _sigmoid(given[:, : 2 * n] + own[:, : 2 * n], xp)
    new = xp.tanh(given[:, 2 * n :] + opened[:, :n] * own[:, 2 * n :])
    return new + opened[:, n:] * (state - new)


def _sigmoid(x: Any, xp: Any) -> Any:
    return 0.5 + 0.5 * xp.tanh(0.5 * x)  # which cannot overflow
