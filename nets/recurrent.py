"""The recurrent core: an LSTM or a GRU that resets its state at the start of each episode."""

import torch
from torch import Tensor, nn

from .tensors import linear_scan

_CLOSED_GATE = -1e9
"""Adding this to a gate's logit makes its sigmoid, and the sigmoid's gradient, exactly 0."""


class RecurrentCore(nn.Module):
    """An LSTM or a GRU whose whole state is one tensor, which is zero when an episode starts.

    A GRU's state is its output h, of `size` entries. An LSTM's is h followed by the cell state c.
    """

    def __init__(self, kind: str, features: int, size: int) -> None:
        super().__init__()
        self.cell = (nn.LSTMCell if kind == "lstm" else nn.GRUCell)(features, size)
        self.size = size
        for weight in (self.cell.weight_ih, self.cell.weight_hh):
            nn.init.orthogonal_(weight)
        for bias in (self.cell.bias_ih, self.cell.bias_hh):
            nn.init.zeros_(bias)

    def forward(self, features: Tensor, state: Tensor) -> Tensor:
        """Returns the next state, from features (N, features) and a state (N, state size)."""
        if isinstance(self.cell, nn.LSTMCell):
            return torch.cat(self.cell(features, state.chunk(2, 1)), 1)
        next_state: Tensor = self.cell(features, state)
        return next_state

    def output(self, state: Tensor) -> Tensor:
        return state[..., : self.size]

    def unroll(self, features: Tensor, state: Tensor, starts: Tensor, max_starts: int) -> Tensor:
        """Returns the output after each step, (N, T, size), from one call of torch's fused kernel.

        That kernel cannot reset a state within a sequence. So an extra step is inserted before each
        episode, whose input closes the gates and thereby zeroes the state.

        Args:
            features: (N, T, features).
            state: (N, state size), the state before the first step.
            starts: (N, T), true at the first step of an episode.
            max_starts: an upper bound on the number of starts in any one row.
        """
        inputs, positions = _insert_reset_steps(features, starts, max_starts)
        weights = self._weights_with_reset()
        # These are has_biases, num_layers, dropout, train and bidirectional.
        options = (True, 1, 0.0, torch.is_grad_enabled(), False)
        inputs = inputs.transpose(0, 1)
        initial = [part.contiguous() for part in state[None].split(self.size, -1)]  # type: ignore[no-untyped-call]
        if isinstance(self.cell, nn.LSTMCell):
            outputs = torch.lstm(inputs, initial, weights, *options, batch_first=False)[0]
        else:
            outputs = torch.gru(inputs, initial[0], weights, *options, batch_first=False)[0]
        rows = torch.arange(len(features), device=features.device)[:, None]
        return outputs[positions, rows]

    def states(self, features: Tensor, state: Tensor, starts: Tensor, outputs: Tensor) -> Tensor:
        """Returns the whole state after each step, from the arguments and the result of `unroll`.

        The fused kernel returns an LSTM's cell state only for the last step. Once the outputs are
        known, so are the gates, and the cell states follow from a linear recurrence.
        """
        cell = self.cell
        if not isinstance(cell, nn.LSTMCell):
            return outputs
        initial_output, initial_cell = state[:, None].chunk(2, -1)
        continues = ~starts[..., None]
        previous = torch.cat((initial_output, outputs[:, :-1]), 1) * continues
        gates = nn.functional.linear(features, cell.weight_ih, cell.bias_ih)
        gates = gates + nn.functional.linear(previous, cell.weight_hh, cell.bias_hh)
        input_gate, forget_gate, candidate, _ = gates.chunk(4, -1)
        factors = torch.cat((torch.zeros_like(initial_cell), forget_gate.sigmoid() * continues), 1)
        terms = torch.cat((initial_cell, input_gate.sigmoid() * candidate.tanh()), 1)
        return torch.cat((outputs, linear_scan(factors, terms)[:, 1:]), -1)

    def _weights_with_reset(self) -> list[Tensor]:
        """Returns the cell's weights, with one more input column for the reset flag.

        The flag closes the first two gates: an LSTM's input and forget gates, or a GRU's reset and
        update gates. A GRU would then output the tanh of its candidate's input bias, so the column
        also cancels that bias.
        """
        cell = self.cell
        gated = 2 * self.size
        column = torch.cat((cell.bias_ih.new_full((gated,), _CLOSED_GATE), -cell.bias_ih[gated:]))
        widened = torch.cat((cell.weight_ih, column[:, None]), 1)
        parts = (widened, cell.weight_hh, cell.bias_ih, cell.bias_hh)
        # cuDNN needs the weights to be contiguous in one buffer.
        flat = torch.cat([part.flatten() for part in parts])
        views = torch.split(flat, [part.numel() for part in parts])
        return [view.view_as(part) for view, part in zip(views, parts, strict=True)]


def _insert_reset_steps(features: Tensor, starts: Tensor, max_starts: int) -> tuple[Tensor, Tensor]:
    """Returns the sequences with a reset step before each start, and the real steps' positions.

    The sequences are (N, T + max_starts, features + 1). Their last column is the reset flag, which
    is 1 in reset steps and in the padding at the end. The positions are (N, T).
    """
    count, length, width = features.shape
    positions = torch.arange(length, device=features.device) + starts.cumsum(1)
    inputs = features.new_zeros(count, length + max_starts, width + 1)
    inputs[..., -1].fill_(1)
    index = positions[..., None].expand(-1, -1, width + 1)
    return inputs.scatter(1, index, nn.functional.pad(features, (0, 1))), positions
