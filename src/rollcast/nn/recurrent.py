"""An LSTM or a GRU: over whole sequences for learning, and one step at a time for acting."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollcast.arrays import namespace_of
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

    def forward(self, x: Tensor, states: Tensor, grid: Tensor) -> Tensor:
        """Run each sequence of a `sequence_grid` from the state of its first row."""
        rows, order = x.shape[0], grid.flatten()
        padded = functional.pad(x, (0, 0, 0, len(order) - rows)).index_select(0, order)
        first = states.index_select(0, grid[0].clamp(max=rows - 1))[None].split(self.features, -1)
        start = tuple(part.contiguous() for part in first)
        outputs: Tensor = self.rnn(
            padded.view(*grid.shape, -1), start if len(start) > 1 else start[0]
        )[0].flatten(0, 1)
        return torch.empty_like(outputs).index_copy_(0, order, outputs)[:rows]


def sequence_grid(labels: Any, shape: tuple[int, int] | None = None) -> Any:
    """Lay out rows as [step, sequence]. Neighbouring rows with the same label are one sequence.

    The grid holds the rows' numbers, and higher numbers as padding, each once. By default it is as
    small as can be. `labels` may be an array or a tensor.
    """
    xp, rows = namespace_of(labels), len(labels)
    sequence = (labels != xp.concatenate([labels[:1], labels[:-1]])).cumsum(0)
    count = shape[1] if shape else int(sequence[-1]) + 1
    bounds = xp.searchsorted(sequence, xp.arange(count + 1, device=labels.device))
    length = shape[0] if shape else int((bounds[1:] - bounds[:-1]).max())
    grid = bounds[:-1] + xp.arange(length, device=labels.device)[:, None]
    is_padding = grid >= bounds[1:]
    return xp.where(is_padding, rows - 1 + is_padding.ravel().cumsum(0).reshape(grid.shape), grid)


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
