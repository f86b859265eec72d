"""With many copies, trajectories travel in blocks, and the learner must see no difference."""

import dataclasses

import numpy as np
import pytest
from rollouts import make_job, make_model, play, through_codec

from headrace.learner.batches import Validator

SHORT = "env.args.max_episode_steps=11"


def with_block(job, block):
    return dataclasses.replace(job, spec=job.spec.model_copy(update={"block": block}))


def played(block, *assignments):
    job = with_block(make_job("CartPole-v1", "actor={envs: 6, unroll: 16}", *assignments), block)
    return job.spec, play(job.spec, make_model(job).policy, 2).trajectories


@pytest.mark.parametrize("block", [3, 4], ids=["even", "with trajectories left over"])
@pytest.mark.parametrize("setting", ["env.frame_stack=3", "network.memory=gru"])
def test_blocks_hold_the_same_batch_as_single_trajectories(block, setting):
    singly, in_blocks = (
        Validator(spec, 1).validate(through_codec(items))
        for spec, items in (played(size, SHORT, setting) for size in (1, block))
    )
    assert len(in_blocks) == 12
    np.testing.assert_equal(in_blocks.fixed, singly.fixed)
    assert len(singly.ragged["final_observation"]) > 12
    np.testing.assert_equal(*(each.ragged["final_observation"] for each in (singly, in_blocks)))


@pytest.mark.parametrize("field", ["reward", "final_observation"])
def test_a_non_finite_trajectory_leaves_the_rest_of_its_block(field):
    spec, blocks = played(3, SHORT)
    whole = Validator(spec, 9).validate(through_codec(blocks))
    blocks[1][field][-1] = np.nan  # which belongs to the sixth trajectory
    validator = Validator(spec, 9)
    kept = validator.validate(through_codec(blocks))
    assert validator.take_counts() == [1, 0]
    np.testing.assert_equal(kept.fixed, {k: np.delete(v, 5, 0) for k, v in whole.fixed.items()})
    owners = np.nonzero(whole.fixed["has_final"])[0]
    expected = whole.ragged["final_observation"][owners != 5]
    np.testing.assert_equal(kept.ragged["final_observation"], expected)


def test_an_earlier_runs_blocks_of_another_size_are_dropped_and_counted():
    spec, blocks = played(3, SHORT)
    foreign = played(4, SHORT)[1][0]
    foreign["run"][:] += 1
    validator = Validator(spec, 9)
    kept = validator.validate(through_codec([foreign, *blocks]))
    assert validator.take_counts() == [0, 4]
    expected = validator.validate(through_codec(blocks))
    np.testing.assert_equal(vars(kept), vars(expected))


@pytest.mark.parametrize(
    ("assignments", "block"),
    [
        (["actor.envs=64"], 1),
        (["actor.envs=1024"], 128),
        (["actor.envs=1024", "learner.count=4"], 32),
        (["actor.envs=1024", "replay.max_items=5000"], 1),
        (["actor.envs=1024", "algorithm.type=dqn"], 1),
        (["actor.envs=200", "learner.fixed_lag=1"], 25),
    ],
)
def test_only_a_queue_of_many_copies_has_blocks(assignments, block):
    job = make_job("CartPole-v1", *assignments)
    assert job.spec.block == block
    assert job.trajectories % (block * job.learner.count) == 0
