"""Ours against torch.distributions."""

import pytest
import torch
from torch import distributions

from headrace.nets.distributions import Bernoulli, Categorical, Gaussian

OUTPUTS = torch.tensor([0.5, -1.0, 2.0, 0.0]).expand(20_000, 4)
MASK = torch.tensor([True, True, False, True])
LOG_DEVIATIONS = torch.tensor([0.0, -1.0, 0.5, -2.0])


def independent(distribution):
    return distributions.Independent(distribution, 1)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Categorical(OUTPUTS, None), distributions.Categorical(logits=OUTPUTS)),
        (Categorical(OUTPUTS, MASK), distributions.Categorical(OUTPUTS.exp() * MASK)),
        (Bernoulli(OUTPUTS, None), independent(distributions.Bernoulli(logits=OUTPUTS))),
        (Bernoulli(OUTPUTS, MASK), independent(distributions.Bernoulli(OUTPUTS.sigmoid() * MASK))),
        (
            Gaussian(OUTPUTS, LOG_DEVIATIONS),
            independent(distributions.Normal(OUTPUTS, LOG_DEVIATIONS.exp())),
        ),
    ],
)
def test_samples_probabilities_entropy_and_mode_agree(ours, theirs):
    torch.manual_seed(0)
    actions, reference = ours.sample(), theirs.sample()
    close = torch.testing.assert_close
    close(ours.log_prob(actions), theirs.log_prob(actions.to(reference)), atol=1e-4, rtol=0)
    close(ours.entropy(), theirs.entropy(), atol=1e-4, rtol=0)
    close(
        torch.std_mean(actions.float(), 0), torch.std_mean(reference.float(), 0), atol=0.05, rtol=0
    )
    close(ours.mode().float(), theirs.mode.float().nan_to_num())


def test_a_nan_observation_still_gives_an_action_that_an_environment_can_take():
    broken = torch.full((3, 4), torch.nan)
    assert set(Categorical(broken, None).sample().tolist()) <= {0, 1, 2, 3}
    assert Categorical(broken, torch.arange(4) == 2).sample().tolist() == [2, 2, 2]
    assert Gaussian(broken, LOG_DEVIATIONS).sample().isfinite().all()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: Categorical(x, MASK), lambda x: distributions.Categorical(logits=x[:, MASK])),
        (
            lambda x: Bernoulli(x, MASK),
            lambda x: independent(distributions.Bernoulli(logits=x[:, MASK])),
        ),
        (lambda x: Gaussian(x, x[0]), lambda x: independent(distributions.Normal(x, x[0].exp()))),
    ],
)
def test_divergences_agree(ours, theirs):
    one, other = torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0))
    expected = distributions.kl_divergence(theirs(one), theirs(other))
    torch.testing.assert_close(ours(one).kl(ours(other)), expected)
