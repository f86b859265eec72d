"""The fused pass over time against the cell, step by step."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rollouts import scramble

from headrace.nets.recurrent import RecurrentCore


def step_by_step(core, features, state, starts):
    states = []
    for time in range(features.shape[1]):
        state = core(features[:, time], state * ~starts[:, time, None])
        states.append(state)
    return torch.stack(states, 1)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@settings(max_examples=25)
@given(
    seed=st.integers(0, 999),
    length=st.integers(1, 11),
    chance=st.sampled_from([0, 0.3, 1]),
    spare=st.integers(0, 2),
)
def test_outputs_states_and_gradients_are_those_of_the_cell(kind, seed, length, chance, spare):
    core = RecurrentCore(kind, 3, 4)
    scramble(core, seed, deviation=1)
    features = torch.randn(5, length, 3, requires_grad=True)
    state = torch.randn(5, 8 if kind == "lstm" else 4)
    starts = torch.rand(5, length) < chance
    expected = step_by_step(core, features, state, starts)

    outputs = core.unroll(features, state, starts, int(starts.sum(1).max()) + spare)

    close = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(outputs, core.output(expected), **close)
    torch.testing.assert_close(core.states(features, state, starts, outputs), expected, **close)
    direction, leaves = torch.randn_like(outputs), (features, *core.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(outputs, leaves, direction),
        torch.autograd.grad(core.output(expected), leaves, direction),
        **close,
    )
