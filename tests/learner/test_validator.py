"""What the learner checks and counts in the trajectories that arrive."""

import numpy as np
import pytest
from rollouts import (
    cartpole,
    counting,
    through_codec,
)

from headrace.core.errors import HeadraceError
from headrace.learner.batches import Validator


def test_episode_returns_are_raw_and_span_unrolls():
    job, _, trajectories = counting(2)
    rows = Validator(job.spec, 1).validate(through_codec(trajectories))
    assert [(each.stage, each.total) for each in rows.episodes] == [(0, 6), (0, 65)]
    assert rows.fixed["discounted_return"][:2].ravel().tolist() == [1, 2.5, 4.25, 11]


def test_bad_trajectories_are_dropped_counted_and_blamed(caplog):
    job, _, trajectories = cartpole()
    trajectories[0]["observation"][3, 1] = np.inf
    trajectories[1]["run"][0] += 1
    validator = Validator(job.spec, max_non_finite=3)
    kept = validator.validate(through_codec(trajectories))
    np.testing.assert_array_equal(kept.fixed["action"], [t["action"] for t in trajectories[2:]])
    assert (validator.take_counts(), validator.take_counts()) == ([1, 1], [0, 0])
    assert "a non-finite 'observation' from actor 'an-actor'" in caplog.text
    assert validator.validate(through_codec(trajectories[:1] * 2)) is None
    with pytest.raises(HeadraceError, match="3 trajectories in a row were non-finite"):
        validator.validate(through_codec(trajectories[:1]))
