"""An LSTM or a GRU: over whole sequences for learning, and one step at a time for acting."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rollcast.nn.inputs import Sequences
from rollcast.settings.model import ModelSettings


class Recurrent(nn.Module):
    """An LSTM or a GRU whose state is one vector: h, followed for an LSTM by c."""

    def __init__(self, inputs: int, model: ModelSettings) -> None:
        super().__init__()
        size = model.lstm_cell_size
        self.features = size
        self.rnn: nn.RNNBase = (nn.LSTM if model.use_lstm else nn.GRU)(inputs, size)
        self.state_size = 2 * size if model.use_lstm else size
        self.cell = lstm_cell if model.use_lstm else gru_cell
        for weight in self.rnn.parameters():
            initialize = nn.init.orthogonal_ if weight.ndim > 1 else nn.init.zeros_
            initialize(weight)

    def step(self, x: Tensor, state: Tensor) -> Tensor:
        next_state: Tensor = self.cell(x, state, list(self.rnn.parameters()), torch)
        return next_state

    def forward(self, x: Tensor, states: Tensor, sequences: Sequences) -> Tensor:
        """Run each sequence from the state of its first row, padded at its end."""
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
    input_weight, hidden_weight, input_bias, hidden_bias = weights
    n = hidden_weight.shape[1]
    sums = x @ input_weight.T + state[:, :n] @ hidden_weight.T + (input_bias + hidden_bias)
    gates = _sigmoid(sums, xp)
    cell = gates[:, n : 2 * n] * state[:, n:] + gates[:, :n] * xp.tanh(sums[:, 2 * n : 3 * n])
    return xp.concatenate([gates[:, 3 * n :] * xp.tanh(cell), cell], axis=1)


def gru_cell(x: Any, state: Any, weights: Sequence[Any], xp: Any) -> Any:
    """One step of `nn.GRU`."""
    input_weight, hidden_weight, input_bias, hidden_bias = weights
    n = hidden_weight.shape[1]
    from_input = x @ input_weight.T + input_bias
    from_state = state @ hidden_weight.T + hidden_bias
    gates = _sigmoid(from_input[:, : 2 * n] + from_state[:, : 2 * n], xp)
    new = xp.tanh(from_input[:, 2 * n :] + gates[:, :n] * from_state[:, 2 * n :])
    return new + gates[:, n:] * (state - new)


def _sigmoid(x: Any, xp: Any) -> Any:
    return 0.5 + 0.5 * xp.tanh(0.5 * x)  # unlike exp, tanh cannot overflow
