"""An LSTM or GRU whose whole state is one tensor, which is zero when an episode starts."""

import torch
from torch import Tensor, nn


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

    def unroll(self, features: Tensor, state: Tensor, starts: Tensor) -> Tensor:
        """The state after each of (N, T) steps. `starts` marks the first steps of episodes."""
        states = []
        for now, keep in zip(features.unbind(1), (~starts[..., None]).unbind(1), strict=True):
            state = self(now, state * keep)
            states.append(state)
        return torch.stack(states, 1)

    def output(self, state: Tensor) -> Tensor:
        return state[..., : self.size]
