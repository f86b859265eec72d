"""Stored states and the burn-in, against a recurrent core that is stepped by hand."""

import pytest
import torch
from rollouts import as_batch, make_job, make_model, play, scramble

from headrace.agents.actor_critic import Predictor
from headrace.agents.sequences import RecurrentEncoder
from headrace.core.errors import ConfigError
from headrace.runs.progress import Counters


def recorded(memory, frames, burn_in):
    """Episodes terminate after 3 steps, or are truncated after 5, so they begin at every time."""
    job = make_job(
        "toy_envs:Counting-v0",
        *("algorithm=dqn", f"env.frame_stack={frames}"),
        f"network={{hidden: 8, memory: {memory}, memory_size: 6, normalize_observations: false}}",
        f"actor={{envs: 1, unroll: 3, burn_in: {burn_in}}}",
        "algorithm={batch_steps: 24, minibatch_steps: 24}",
    )
    model = make_model(job)
    played = play(job.spec, model.policy, 9)
    return model, as_batch(job.spec, played.trajectories[:8]), played


def by_hand(step, batch, played, burn_in, stored_states):
    """Returns the outputs after each observation and after its successor, row by row."""
    seen = [{"observation": torch.tensor(each["observation"])} for each in played.seen]
    ended = (batch.terminated | batch.truncated).flatten().tolist()
    last_observations = batch.transitions(batch.all_steps()).next_observations["observation"]
    length = batch.rewards.shape[1]
    outputs, next_outputs = [], []
    for first in range(0, len(ended), length):
        earliest = max(0, first - burn_in)
        state = stored_states[earliest]
        for time in range(earliest, first + length):
            output, state = step(seen[time], state)
            if time >= first:
                outputs.append(output)
                next_outputs.append(step({"observation": last_observations[time, None]}, state)[0])
            state = state * (not ended[time])
    return torch.cat(outputs), torch.cat(next_outputs)


def states_of_the_actor(policy, batch, played):
    states = [torch.zeros(1, policy.inputs.config.state_size)]
    ends = (batch.terminated | batch.truncated).flatten()
    for seen, has_ended in zip(played.seen, ends, strict=False):
        _, state = policy({"observation": torch.tensor(seen["observation"])}, states[-1])
        states.append(state * ~has_ended)
    return states


@pytest.mark.parametrize(
    ("memory", "frames", "burn_in"), [("lstm", 1, 0), ("lstm", 3, 2), ("gru", 1, 3), ("gru", 2, 1)]
)
@torch.no_grad()
def test_new_weights_start_from_the_stored_state_before_the_burn_in(memory, frames, burn_in):
    model, batch, played = recorded(memory, frames, burn_in)
    policy, steps = model.policy, batch.all_steps()
    stored = states_of_the_actor(policy, batch, played)
    scramble(policy, 1)

    def step_policy(seen, state):
        features, state = policy(seen, state)
        return features.policy, state

    found = Predictor(policy, model.context_for(batch, Counters())).unroll(batch, steps, False)
    expected, _ = by_hand(step_policy, batch, played, burn_in, stored)
    torch.testing.assert_close(found.features.policy.flatten(0, 1), expected)

    assert batch.truncated.any()
    goes_on = ~batch.terminated.flatten()
    for for_critic in (False, True):
        network = RecurrentEncoder(policy.inputs, for_critic)
        expected, expected_next = by_hand(
            lambda seen, state, network=network: network(policy.inputs(seen), state),
            *(batch, played, burn_in, [state * (not for_critic) for state in stored]),
        )
        found = network.unroll(policy.inputs, batch, steps)
        torch.testing.assert_close(found.features, expected)
        torch.testing.assert_close(found.next_features[goes_on], expected_next[goes_on])


def test_the_burn_in_has_no_gradient():
    model, batch, _ = recorded("lstm", 1, 2)
    earlier, own = (
        batch.fields[f"{kind}observation"].requires_grad_() for kind in ("burn_in_", "")
    )
    inputs = model.policy.inputs
    RecurrentEncoder(inputs).unroll(inputs, batch, batch.all_steps()).features.sum().backward()
    assert earlier.grad is None
    assert own.grad.any()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["algorithm=dqn", "network.memory=gru"], (16, 8)),
        (["algorithm=dqn", "network.memory=gru", "actor.unroll=64"], (64, 32)),
        (["algorithm=dqn"], (8, 0)),
        (["network.memory=gru", "actor.unroll=32"], (32, 0)),
    ],
)
def test_only_a_recurrent_core_that_learns_from_a_buffer_burns_in_by_default(settings, expected):
    actor = make_job("CartPole-v1", *settings).spec.actor
    assert (actor.unroll, actor.burn_in) == expected


@pytest.mark.parametrize(
    ("memory", "message"), [("none", "set network.memory"), ("gru", "at most actor.unroll")]
)
def test_a_burn_in_that_cannot_be_used_is_refused(memory, message):
    with pytest.raises(ConfigError, match=message):
        make_job("CartPole-v1", f"network.memory={memory}", "actor={unroll: 8, burn_in: 9}")
