"""The fast recursions against the formulas as they are printed."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from headrace.agents.losses import advantages_and_targets, next_values


def literal(rewards, values, finals, terminated, truncated, rho, gamma, lam):
    """One trajectory. v_s = V(x_s) + Σ_t gamma^(t-s) (Π_{i<t} λ rho_i) rho_t δ_t, in an episode."""
    length = len(rewards)

    def delta(t):
        following = 0 if terminated[t] else finals[t] if truncated[t] else values[t + 1]
        return rewards[t] + gamma * following - values[t]

    def target(s):
        total = values[s]
        for t in range(s, length):
            trace = math.prod(lam * rho[i] for i in range(s, t))
            total += gamma ** (t - s) * trace * rho[t] * delta(t)
            if terminated[t] or truncated[t]:
                break
        return total

    def advantage(s):
        if terminated[s] or truncated[s] or s == length - 1:
            return delta(s)
        return rewards[s] + gamma * (lam * target(s + 1) + (1 - lam) * values[s + 1]) - values[s]

    return [advantage(s) for s in range(length)], [target(s) for s in range(length)]


@given(
    seed=st.integers(0, 2**32),
    length=st.integers(1, 12),
    gamma=st.floats(0, 1),
    lam=st.floats(0, 1),
    on_policy=st.booleans(),
)
def test_advantages_and_targets_match_the_formulas(seed, length, gamma, lam, on_policy):
    rng = np.random.default_rng(seed)
    rewards, finals = rng.normal(size=(2, 3, length))
    values = rng.normal(size=(3, length + 1))
    ending = rng.integers(0, 6, (3, length))
    terminated, truncated = ending == 0, ending == 1
    rho = np.ones((3, length)) if on_policy else np.minimum(1, rng.lognormal(size=(3, length)))

    tensor = torch.from_numpy
    following = next_values(*map(tensor, (values, finals, terminated, truncated)))
    advantages, targets = advantages_and_targets(
        *(tensor(rewards), tensor(values[:, :-1]), following, tensor(ending < 2), tensor(rho)),
        *(gamma, lam),
    )

    for row in range(3):
        columns = (rewards, values, finals, terminated, truncated, rho)
        expected = literal(*(column[row] for column in columns), gamma, lam)
        np.testing.assert_allclose([advantages[row], targets[row]], expected, atol=1e-9)


def test_mismatched_shapes_are_refused_rather_than_broadcast():
    grid, column = torch.zeros(2, 3), torch.zeros(2, 1)
    with pytest.raises(ValueError, match="one shape"):
        advantages_and_targets(column, grid, grid, grid.bool(), grid, 0.9, 0.9)
