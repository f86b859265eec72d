"""A buffer that favours recent trajectories, from an actor's sender to the learner's weights."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
from rollouts import CPU, make_job, make_model, play

from headrace.actor.recorders import Trajectory
from headrace.actor.rollout import Experience
from headrace.actor.sender import Sender
from headrace.agents.recency import recency_factors
from headrace.core.errors import ConfigError
from headrace.core.protocol import MAX_PRIORITY
from headrace.core.stopping import Stop
from headrace.learner.batches import make_rank_batch
from headrace.learner.sources import BufferSource
from headrace.runs.progress import Counters

DQN = ("algorithm={type: dqn, recency_exponent: 4}", "replay.priority_exponent=0.5")


def test_recent_data_is_drawn_more_and_importance_weights_undo_only_its_td_error(serve, connect):
    """Times of 32 and 96 updates make the later trajectory 3^(4 x 0.5) = 9 times as likely."""
    job = make_job("CartPole-v1", *DQN, "actor.envs=2", "algorithm.batch_steps=4096")
    spec = job.spec
    table = {"sampler": "prioritized", "priority_exponent": 0.5}
    client = connect(serve(tables={"default": table, "reports": {}}))
    early, late = play(spec, make_model(job).policy, 1).trajectories
    late["policy_version"] += 64
    with contextlib.closing(Sender(client, spec, Stop())) as sender:
        sender.send_now(Experience([Trajectory("", 0, early, 4), Trajectory("", 1, late, 1)], []))
    state = SimpleNamespace(
        **{"job": job, "spec": spec, "client": client, "prefetch": 0, "counters": Counters()},
        ranks=SimpleNamespace(size=1),
    )
    reports = SimpleNamespace(take=lambda: (0, []), read=lambda: None)

    def draw():
        batch = make_rank_batch(source.fetch(Stop()), spec, CPU)
        fields = batch.trajectories.fields
        is_late = fields["policy_version"][:, 0] > 1
        ratio = fields["frequency"][~is_late].mean() / fields["frequency"][is_late].mean()
        batch.trajectories.priorities[:] = 1
        source.acknowledge(batch)
        return is_late.float().mean().item(), ratio.item()

    with contextlib.closing(BufferSource(state, "", reports)) as source:
        assert draw() == (pytest.approx(9 / 11, abs=0.08), pytest.approx(2))
        *_, updated = (draw() for _ in range(3))
        assert updated == (pytest.approx(9 / 10, abs=0.07), pytest.approx(1))


def test_time_goes_on_across_a_resume_and_stays_a_valid_priority():
    spec = make_job("CartPole-v1", "algorithm={type: dqn, recency_exponent: 8}").spec
    resumed = spec.model_copy(update={"first_version": 10**12, "first_update": 500})
    updates = np.array([[0], [499], [510], [10**7]])
    factors = recency_factors(spec, spec.first_version + updates)
    np.testing.assert_array_equal(recency_factors(resumed, 10**12 - 500 + updates), factors)
    assert 0 < factors[0] < factors[1] < factors[2] < factors[3] < MAX_PRIORITY


def test_an_agent_with_no_buffer_refuses_it():
    with pytest.raises(ConfigError, match="is for a replay buffer"):
        make_job("CartPole-v1", "algorithm.recency_exponent=1")
