"""A user's network as an ordinary module: its modes, and state of any kind."""

import pytest
import torch
from rollouts import (
    CPU,
    SMALL,
    as_batch,
    cartpole,
    flat_weights,
    make_job,
    play,
    predict_all,
    scramble,
    update,
)

from headrace.agents.factory import make_policy
from headrace.agents.local_inference import LocalInference, decode_weights
from headrace.core.errors import ConfigError
from headrace.core.stopping import Stop
from headrace.learner.model import Models, NonFiniteError, Snapshot
from headrace.learner.placement import Placement
from headrace.learner.ranks import Ranks
from headrace.nets.tensors import pack_state


@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
def test_dropout_and_batch_norm_are_no_change_of_policy_but_still_train(algorithm):
    own = f"algorithm={{type: {algorithm}, epochs: 1, max_kl: 1e-6}}"
    job, model, _ = cartpole("network=toy_parts:Normed", own)
    scramble(model.policy, 0, deviation=1)
    norm = model.policy.encoder.layers[1]
    assert norm.num_batches_tracked == 0
    before = model.policy.action_head.weight.clone()
    metrics = update(model, job, play(job.spec, model.policy, 2).trajectories)
    assert (metrics["optimizer_steps"], metrics.get("clip_fraction", 0)) == (1, 0)
    assert norm.num_batches_tracked == 1
    assert not torch.equal(model.policy.action_head.weight, before)


def hoarder():
    job = make_job("CartPole-v1", *SMALL, "network=toy_parts:Hoarder")
    models = Models(job, Ranks(Placement(), CPU, Stop(), 60), CPU, Stop())
    return job, models, *models.by_policy.values()


def test_an_actor_gets_all_state_and_acts_as_the_learner_predicts():
    job, models, model = hoarder()
    trajectories = play(job.spec, model.policy, 2).trajectories
    encoder = model.policy.encoder
    assert (encoder.training, encoder.notes["calls"]) == (True, 0)
    wave, exact = encoder.wave.clone(), encoder.exact.weight.clone()
    update(model, job, trajectories)
    assert not torch.equal(encoder.wave, wave)
    assert not torch.equal(encoder.exact.weight, exact)

    sent = Snapshot(models.published(1), models.finite_check).to_bytes()
    torch.manual_seed(99)  # as each actor has a seed of its own
    policy = make_policy(job.spec, CPU)
    assert not policy.encoder.frozen.training
    LocalInference(policy).load(decode_weights(sent), 1)
    assert torch.equal(flat_weights(policy), flat_weights(model.policy))
    assert policy.encoder.notes["calls"] == 4
    assert policy.encoder.notes[7][1:] == ("text", [None])
    assert policy.encoder.bound == torch.inf
    batch = as_batch(job.spec, play(job.spec, policy, 2).trajectories)
    torch.testing.assert_close(predict_all(model, batch).log_probs, batch.log_probs)


@pytest.mark.parametrize(("name", "value"), [("bound", torch.nan), ("first.bias", torch.inf)])
def test_state_that_diverges_is_still_refused(name, value):
    _, models, model = hoarder()
    model.policy.encoder.state_dict()[name].fill_(value)
    with pytest.raises(NonFiniteError, match=name):
        Snapshot(models.state()["policy"], models.finite_check).to_bytes()


def test_extra_state_that_cannot_be_saved_is_named():
    with pytest.raises(ConfigError, match=r"'encoder\._extra_state' holds a set"):
        pack_state({"encoder._extra_state": {"seen": set()}})
