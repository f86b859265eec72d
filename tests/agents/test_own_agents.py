"""Agents of the user's own: each trap either works or raises."""

import copy

import pytest
import torch
from rollouts import (
    as_batch,
    cartpole,
    counting,
    flat_weights,
    make_job,
    make_model,
    play,
    update,
)

from headrace.api.agent import Predictor
from headrace.core.errors import ConfigError
from headrace.runs.progress import Counters


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("network=toy_parts:TooManyAxes", r"tensor of \(2, features\), not \(2, 1, 4\)"),
        ("network=toy_parts:PassThru", "Did you mean 'PassThrough'"),
        ("network={type: 'toy_parts:Normed', args: {size: 1}}", "network.args do not suit Normed"),
        ("algorithm=toy_parts:Normed", "has no Agent named 'Normed'"),
        ("algorithm=absent:Thing", "Cannot import 'absent' for algorithm.type"),
    ],
)
def test_a_mistake_in_the_users_own_parts_is_named(setting, said):
    with pytest.raises(ConfigError, match=said):
        make_model(make_job("CartPole-v1", setting))


def test_a_second_batch_in_one_update_is_valued_by_its_own_last_observations():
    job, model, _ = counting(8)
    played = play(job.spec, model.policy, 2).trajectories
    batches = [as_batch(job.spec, [trajectory]) for trajectory in played]
    predictor = Predictor(model.policy, model.context_for(batches[0], Counters()))
    assert [predictor.evaluate(batch).next_values[0, -1] for batch in batches] == [105, 305]


def test_a_loss_on_the_value_alone_leaves_the_policy_as_it_is():
    job, model, trajectories = cartpole("algorithm=toy_parts:Phasic")
    policy = model.policy

    def weights():
        return [flat_weights(part) for part in (policy.encoder, policy.action_head)]

    update(model, job, trajectories)  # gives Adam momentum in every weight
    before, value_head = weights(), flat_weights(policy.value_head)
    update(model, job, trajectories, Counters(updates=1))
    assert all(map(torch.equal, weights(), before))
    assert not torch.equal(flat_weights(policy.value_head), value_head)


def test_zero_grad_changes_nothing_not_even_the_clipping():
    found = []
    for zeroes in ("true", "false"):
        own = f"algorithm={{type: 'toy_parts:Phasic', zeroes: {zeroes}}}"
        job, model, trajectories = cartpole(own, "algorithm.max_gradient_norm=0.001")
        update(model, job, trajectories)
        assert model.optimizations["main"].gradient.norm() == pytest.approx(0.001, rel=1e-3)
        found.append(flat_weights(model.policy))
    assert torch.equal(*found)


def scripted(*settings):
    sizes = ("algorithm={batch_steps: 16, minibatch_steps: 16}", "actor={envs: 2, unroll: 8}")
    job = make_job("CartPole-v1", "algorithm=toy_agents:Scripted", *sizes, *settings)
    model = make_model(job)
    trajectories = play(job.spec, model.policy, 1).trajectories
    return model, lambda: update(model, job, trajectories)


@pytest.mark.parametrize("form", ["none", "averaged"])
def test_each_optimiser_moves_only_what_it_holds_and_is_clipped_apart(form):
    model, run = scripted(f"algorithm.mistake={form}")
    metrics = run()
    agent = model.agent
    assert (metrics["gradient_norm/first"], metrics["gradient_norm/second"]) == (0.25, 30)
    assert (agent.first.item(), agent.second.item()) == pytest.approx((-0.25, -0.5), rel=1e-4)


def test_a_non_finite_gradient_skips_the_step_of_that_optimiser_alone():
    model, run = scripted("algorithm.mistake=nan")
    metrics = run()
    assert (metrics["skipped_steps/first"], metrics["skipped_steps/second"]) == (0, 1)
    assert (model.agent.first.item(), model.agent.second.item()) == pytest.approx((-0.25, 0))


def test_only_the_policy_is_published_and_every_optimiser_is_restored():
    (unbroken, run), (resumed, run_resumed) = scripted(), scripted()
    run()
    state = copy.deepcopy(unbroken.state())
    assert set(state["policy"]) == set(unbroken.policy.state_dict())
    assert {"algorithm.first", "algorithm.second"} <= set(state["algorithm"])
    resumed.load(state)
    run()
    run_resumed()
    assert torch.equal(flat_weights(resumed.agent), flat_weights(unbroken.agent))
    assert unbroken.agent.second.item() == pytest.approx(-0.5 - 0.95, rel=1e-4)


def test_a_policys_extras_reach_the_update():
    model, run = scripted()
    run()
    batch = model.agent.batch
    seen = batch.observations(batch.all_steps())["observation"]
    assert torch.equal(batch.fields["pole"], seen[..., 2:])


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        ("unheld", "No optimiser of toy_agents:Scripted holds 'second'"),
        ("stranger", "An optimiser must hold parameters of the agent"),
        ("detached", "A loss reaches no parameter of the optimiser"),
        ("misnamed", "no optimiser named 'secnd'. Did you mean 'second'"),
        ("broadcast", "'loss' must have an entry for each step"),
        ("nameless", "must return a dict with a 'loss'"),
        ("own step", "Use context.step"),
    ],
)
def test_a_mistake_that_would_train_silently_wrong_raises(mistake, said):
    with pytest.raises(ConfigError, match=said):
        scripted(f"algorithm.mistake={mistake}")[1]()
