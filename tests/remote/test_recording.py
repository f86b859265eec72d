"""What an actor records of outside simulators, which call it over real gRPC."""

import random

import numpy as np
import pytest
import torch
from rollouts import as_batch, flat_weights, predict_all, update
from support import wait_until

from headrace.runs.progress import Counters

BOX = "{type: box, low: [0, -4], high: [10, 4]}"
SMALL = "algorithm={batch_steps: 8, minibatch_steps: 8}"


def play(client, episode, steps, end="terminated", **options):
    """The observation is [episode, step], and a step's reward is its number from 1."""
    actions = [client.begin([episode, 0], **options)]
    actions += [client.step([episode, step], step) for step in range(1, steps)]
    if end:
        client.end([episode, steps], steps, truncated=end == "truncated")
    return actions


def test_an_unroll_spans_episodes_and_keeps_their_true_last_observations(acting):
    actor = acting()
    client = actor.client()
    actions = play(client, 1, 1, "truncated") + play(client, 2, 2) + play(client, 3, 2, None)
    (fields,), episodes = actor.finish()
    assert fields["observation"].tolist() == [[1, 0], [2, 0], [2, 1], [3, 0], [3, 1]]
    assert fields["final_observation"].tolist() == [[1, 1], [2, 2]]
    assert fields["action"].tolist() == actions[:4]
    assert fields["reward"].tolist() == [1, 1, 2, 1]
    assert fields["truncated"].tolist() == [True, False, False, False]
    assert fields["terminated"].tolist() == [False, False, True, False]
    assert [(each.total, each.metrics["episode_length"]) for each in episodes] == [(1, 1), (3, 2)]


@pytest.mark.parametrize("how", ["leaves", "begins again"])
@pytest.mark.parametrize("room", [1, 8])
def test_a_broken_episode_is_truncated_at_its_last_observation_with_no_step_made_up(
    acting, how, room
):
    actor = acting("algorithm.correction=adaptive", f"env.max_simulators={room}")
    client = actor.client(name="first")
    play(client, 1, 3, None)
    if how == "leaves":
        client.close()
        wait_until(lambda: not actor.server.simulators.connected)
        client = actor.client(name="second")
    play(client, 2, 3, None)
    (fields,), episodes = actor.finish()
    assert fields["observation"].tolist() == [[1, 0], [1, 1], [2, 0], [2, 1], [2, 2]]
    assert fields["reward"].tolist() == [1, 2, 1, 2]
    assert fields["truncated"].tolist() == [False, True, False, False]
    assert fields["final_observation"].tolist() == [[1, 2]]
    assert fields["discounted_return"][2] == 1
    assert episodes == []
    by_learner = predict_all(actor.model, as_batch(actor.job.spec, [fields])).next_values[0]
    assert fields["next_value"] == pytest.approx(by_learner.numpy(), abs=1e-5)


@pytest.mark.parametrize("settings", ["network.memory=lstm", "env.frame_stack=3"])
def test_the_learner_sees_what_the_policy_saw_however_simulators_come_and_go(acting, settings):
    actor = acting(settings, "algorithm.correction=adaptive")
    draw = random.Random(0)
    clients = [actor.client(name=str(number)) for number in range(3)]
    playing = set()
    for _ in range(300):
        number = draw.randrange(3)
        client, seen, chance = clients[number], [draw.uniform(-3, 3), number], draw.random()
        if number not in playing or chance < 0.05:
            client.begin(seen, evaluation=draw.random() < 0.2)
            playing.add(number)
        elif chance < 0.2:
            client.end(seen, 1, truncated=chance < 0.12)
            playing.remove(number)
        elif chance < 0.25:
            client.close()
            clients[number] = actor.client(name=str(number))
            playing.remove(number)
        else:
            client.step(seen, 1)
    trajectories, _ = actor.finish()
    assert len(trajectories) > 30
    batch = as_batch(actor.job.spec, trajectories)
    again = predict_all(actor.model, batch)
    assert batch.values.std() > 0.005
    torch.testing.assert_close(again.log_probs, batch.log_probs)
    torch.testing.assert_close(again.values, batch.values)
    torch.testing.assert_close(again.next_values, batch.next_values)


@pytest.mark.parametrize(
    ("agent", "space", "taken", "stored"),
    [("sac", BOX, [7.5, -4], [0.5, -1]), ("dqn", "{type: discrete, n: 99, start: 1}", 99, 98)],
)
def test_a_buffer_gets_the_action_that_was_applied(acting, agent, space, taken, stored):
    actor = acting(f"algorithm.type={agent}", action_space=space)
    client = actor.client()
    client.begin([0, 0])
    action = client.step([0, 1], 0, taken=taken)
    client.step([0, 2], 0, taken=action)  # which is no override
    client.step([0, 3], 0)
    client.end([0, 4], 0, taken=taken)
    (fields,), _ = actor.finish()
    assert fields["overridden"].tolist() == [True, False, False, True]
    assert fields["action"][[0, 3]].tolist() == [stored, stored]
    assert stored not in fields["action"][1:3].tolist()


@pytest.mark.parametrize("agent", ["ppo", "impala", "ppg"])
@pytest.mark.parametrize("overrides", [8, 7])
def test_an_overridden_step_trains_the_value_but_not_the_policy(acting, agent, overrides):
    actor = acting(SMALL, f"algorithm.type={agent}")
    client = actor.client()
    chosen = [client.begin([0, 0])]
    for step in range(1, 9):
        taken = (chosen[-1] + 1) % 3 if step <= overrides else None
        chosen.append(client.step([0, step], step, taken=taken))
    trajectories, _ = actor.finish()
    assert np.concatenate([each["action"] for each in trajectories]).tolist() == chosen[:8]
    policy = actor.model.policy
    parts = (policy.encoder, policy.action_head, policy.value_head)
    before = [flat_weights(part) for part in parts]
    update(actor.model, actor.job, trajectories)
    moved = [not torch.equal(old, flat_weights(p)) for old, p in zip(before, parts, strict=True)]
    assert moved == [overrides < 8, overrides < 8, True]


def test_the_reward_of_an_overridden_step_counts_for_the_steps_before_it(acting):
    actor = acting(SMALL, "algorithm={gamma: 0.5, gae_lambda: 1, normalize_rewards: false}")
    client = actor.client()
    client.begin([0, 0])
    client.step([0, 1], 0)
    action = client.step([0, 2], 0)
    client.step([0, 3], -8, taken=(action + 1) % 3)
    client.end(None, 0)
    batch = as_batch(actor.job.spec, actor.finish()[0])
    targets = actor.model.agent.targets(batch, actor.model.context_for(batch, Counters()))
    assert targets.values[0].tolist() == pytest.approx([-2, -4, -8, 0], abs=1e-5)
    assert (targets.advantages[0] == 0).tolist() == [False, False, True, False]


def test_an_evaluation_is_greedy_and_scored_but_not_recorded(acting):
    actor = acting(action_space=BOX)
    client = actor.client()
    play(client, 1, 2)
    first, second = (np.array(play(client, 5, 3, evaluation=True)) for _ in range(2))
    sampled = np.array(play(client, 5, 3))
    (fields,), episodes = actor.finish()
    assert (first == second).all()
    assert (first != sampled).all()
    assert fields["observation"][:4].tolist() == [[1, 0], [1, 1], [5, 0], [5, 1]]
    assert [(e.total, "evaluation" in e.metrics) for e in episodes] == [
        (3, False),
        (6, True),
        (6, True),
        (6, False),
    ]


def test_masks_are_obeyed_and_info_is_reported(acting):
    actor = acting(action_space="{type: multi_discrete, nvec: [3, 2], masked: true}")
    client = actor.client()
    actions = [client.begin([0, 0], mask=[0, 0, 1, 1, 0])]
    actions.append(client.step([0, 1], 0, mask=([0, 1, 0], [0, 1]), info={"a": 1, "b": {"c": 2}}))
    actions.append(client.step([0, 2], 0, info={"action_mask": [1, 0, 0, 0, 1], "text": "x"}))
    client.step([0, 3], 0)
    client.end([0, 4], 0, info={"a": np.float32(3), "bad": float("nan")})
    (fields,), (episode,) = actor.finish()
    assert np.array(actions).tolist() == [[2, 0], [1, 1], [0, 1]]
    assert fields["mask.0"][:4].tolist() == [[0, 0, 1], [0, 1, 0], [1, 0, 0], [1, 1, 1]]
    assert episode.metrics == {"episode_length": 4, "info/a": 3, "info/b/c": 2}


def test_a_lone_simulator_explores_with_every_epsilon_and_reports_the_lower_half(acting):
    actor = acting("algorithm.type=dqn", "actor.envs=4")
    client = actor.client()
    for episode in range(8):
        play(client, episode, 4)
    trajectories, episodes = actor.finish()
    greedy = np.array([each["log_prob"].max() for each in trajectories])
    assert len(set(greedy[:4])) == 4
    assert greedy[:4].tolist() == greedy[4:].tolist()
    assert len(episodes) == 4


def test_nested_spaces_and_images_arrive_whole(acting):
    camera = "{type: box, shape: [3, 40, 40], dtype: uint8}"
    gears = "{type: tuple, spaces: [{type: discrete, n: 3, start: -1}, {type: MultiBinary, n: 2}]}"
    actor = acting(
        "network.type=mlp",
        observation_space=f"{{type: dict, spaces: {{camera: {camera}, gears: {gears}}}}}",
        action_space=f"{{type: dict, spaces: {{steer: {BOX}, gears: {gears}}}}}",
    )
    client = actor.client()
    image = np.random.default_rng(0).integers(0, 256, (3, 40, 40), np.uint8)
    seen = {"camera": image, "gears": (-1, [1, 0]), "note": "left out"}
    action = client.begin(seen)
    assert (action["steer"].dtype, type(action["gears"]), type(action["gears"][0])) == (
        np.float32,
        tuple,
        int,
    )
    for _ in range(4):
        client.step(seen, 0, taken={"steer": [1, 1], "gears": (1, [1, 1])})
    (fields,), _ = actor.finish()
    assert (fields["observation.camera"][0] == image.transpose(1, 2, 0)).all()
    assert fields["observation.gears.0"][0].tolist() == [0]
    assert fields["observation.gears.1"][0].tolist() == [1, 0]
    assert fields["overridden"].all()
