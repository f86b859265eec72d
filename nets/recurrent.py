"""An LSTM or GRU whose whole state is one tensor, which is zero when an episode starts."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .tensors import linear_scan

_SHUT = -1e9
"""Added to a gate, it makes the sigmoid and its gradient exactly 0."""


class _Sequence(NamedTuple):
    """(N, slots, ...): the steps in order, with a slot before each start that clears the state."""

    inputs: Tensor
    """Features, and a last column that is 1 in slots with no step."""
    rows: Tensor
    slots: Tensor
    """(N, T): where each step is."""


class RecurrentCore(nn.Module):
    def __init__(self, kind: str, features: int, size: int) -> None:
        super().__init__()
        self.cell = (nn.LSTMCell if kind == "lstm" else nn.GRUCell)(features, size)
        self.size = size
        for weight in (self.cell.weight_ih, self.cell.weight_hh):
            nn.init.orthogonal_(weight)
        for bias in (self.cell.bias_ih, self.cell.bias_hh):
            nn.init.zeros_(bias)

    def forward(self, features: Tensor, state: Tensor) -> Tensor:
        """(N, features) and (N, state size) to the next state."""
        if isinstance(self.cell, nn.LSTMCell):
            return torch.cat(self.cell(features, state.chunk(2, 1)), 1)
        following: Tensor = self.cell(features, state)
        return following

    def output(self, state: Tensor) -> Tensor:
        return state[..., : self.size]

    def unroll(self, features: Tensor, state: Tensor, starts: Tensor, most_starts: int) -> Tensor:
        """The output after each of (N, T) steps, from one call of torch's fused kernel.

        `starts` marks the first steps of episodes, of which no row has more than `most_starts`.
        The kernel cannot reset a state, so before each start it gets a step that shuts the gates.
        """
        sequence = _spread(features, starts, most_starts)
        weights = self._weights()
        # With biases, one layer, no dropout, whether a backward pass may follow, one direction.
        options = (True, 1, 0.0, torch.is_grad_enabled(), False)
        inputs = sequence.inputs.transpose(0, 1)
        first = [part.contiguous() for part in state[None].split(self.size, -1)]  # type: ignore[no-untyped-call]
        if isinstance(self.cell, nn.LSTMCell):
            outputs = torch.lstm(inputs, first, weights, *options, batch_first=False)[0]
        else:
            outputs = torch.gru(inputs, first[0], weights, *options, batch_first=False)[0]
        return outputs[sequence.slots, sequence.rows]

    def states(self, features: Tensor, state: Tensor, starts: Tensor, outputs: Tensor) -> Tensor:
        """The whole state after each step, from what `unroll` took and gave.

        The kernel keeps an LSTM's cells to itself. Given the outputs, they are linear in time.
        """
        cell = self.cell
        if not isinstance(cell, nn.LSTMCell):
            return outputs
        first_output, first_cell = state[:, None].chunk(2, -1)
        goes_on = ~starts[..., None]
        before = torch.cat((first_output, outputs[:, :-1]), 1) * goes_on
        gates = nn.functional.linear(features, cell.weight_ih, cell.bias_ih)
        gates = gates + nn.functional.linear(before, cell.weight_hh, cell.bias_hh)
        write, keep, candidate, _ = gates.chunk(4, -1)
        factors = torch.cat((torch.zeros_like(first_cell), keep.sigmoid() * goes_on), 1)
        terms = torch.cat((first_cell, write.sigmoid() * candidate.tanh()), 1)
        return torch.cat((outputs, linear_scan(factors, terms)[:, 1:]), -1)

    def _weights(self) -> list[Tensor]:
        """The cell's, with a column for the input that clears the state.

        It shuts the first two gates: input and forget, or reset and update. A GRU then takes the
        tanh of its third bias, which the column cancels.
        """
        cell = self.cell
        gated = 2 * self.size
        column = torch.cat((cell.bias_ih.new_full((gated,), _SHUT), -cell.bias_ih[gated:]))
        widened = torch.cat((cell.weight_ih, column[:, None]), 1)
        parts = (widened, cell.weight_hh, cell.bias_ih, cell.bias_hh)
        # cuDNN wants them end to end in one buffer.
        flat = torch.cat([part.flatten() for part in parts])
        views = torch.split(flat, [part.numel() for part in parts])
        return [view.view_as(part) for view, part in zip(views, parts, strict=True)]


def _spread(features: Tensor, starts: Tensor, most_starts: int) -> _Sequence:
    count, length, width = features.shape
    rows = torch.arange(count, device=features.device)[:, None]
    slots = torch.arange(length, device=features.device) + starts.cumsum(1)
    inputs = features.new_zeros(count, length + most_starts, width + 1)
    inputs[..., -1].fill_(1)
    places = slots[..., None].expand(-1, -1, width + 1)
    return _Sequence(inputs.scatter(1, places, nn.functional.pad(features, (0, 1))), rows, slots)
