"""What an actor records of a game, beside a plain PettingZoo loop with the same moves."""

import itertools
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pettingzoo.classic import tictactoe_v3
from rollouts import CPU, as_batch, make_job, make_model, predict_all, rolling, scramble
from toy_games import Nim, Skirmish

from headrace.actor.sender import spread_episodes
from headrace.agents.factory import make_policy
from headrace.agents.fields import unpack_episodes
from headrace.agents.inference import ActingSettings, Answer
from headrace.agents.local_inference import LocalInference, LocalPolicies
from headrace.agents.spec import OFFERED_OPPONENT
from headrace.core.errors import HeadraceError

SKIRMISH = "pettingzoo:toy_games"
NIM = "pettingzoo:toy_games:Nim"
TICTACTOE = "pettingzoo:pettingzoo.classic.tictactoe_v3"
SMALL = ("actor.unroll=4", "algorithm={batch_steps: 16, minibatch_steps: 16}")


def record(spec, policies, steps):
    """The trajectories of each policy."""
    found = defaultdict(list)
    with rolling(spec, policies) as rollout:
        for _ in range(steps):
            rollout.step()
            if len(rollout):
                spread_episodes(experience := rollout.take())
                for trajectory in experience.trajectories:
                    found[trajectory.policy].append(trajectory.fields)
    return found


def local_policies(spec, tensors):
    policies = LocalPolicies(spec, ticket=0, seed=0, kept_members=1)
    policies.load(tensors, 1)
    return policies


def scripted(spec, script):
    """Each policy plays its one agent's script, and skips the moves that are not allowed."""

    def player(moves):
        def act(observations, state, greedy):
            move = next(
                m for m in moves if "mask" not in observations or observations["mask"][0, m]
            )
            return Answer({"action": np.array([move])}, {"log_prob": np.zeros(1, "f")}, None, 1)

        return SimpleNamespace(acting_settings=lambda *_: ActingSettings({}, range(1), {}), act=act)

    return {name: player(script(group.agents[0])) for name, group in spec.spaces.policies.items()}


def steps_of(trajectories, part):
    """(observation, action, reward, terminated, truncated, what it bootstraps from)"""
    steps = []
    for each in trajectories:
        finals = iter(each[f"final_{part}"])
        for t, ends in enumerate(zip(each["terminated"], each["truncated"], strict=True)):
            following = next(finals) if any(ends) else each[part][t + 1]
            row = (each[part][t].ravel().tolist(), each["action"][t], each["reward"][t], *ends)
            steps.append((*row, None if ends[0] else following.ravel().tolist()))
    return steps


def episodes_of(found):
    every = (each for trajectories in found.values() for each in trajectories)
    return [e for each in every for e in unpack_episodes(0, each["episode_return"], each["actor"])]


def alone(env_id, agents, *settings):
    own = "policies={" + ", ".join(f"p{agent}: ['{agent}']" for agent in agents) + "}"
    return make_job(env_id, own, "actor.envs=1", "self_play=false", *SMALL, *settings).spec


def test_a_parallel_game_with_deaths_and_a_late_joiner_is_recorded_step_for_step():
    def script(agent):
        moves = {"scout_0": [0, 3, 1, 1, 2, 0, 1, 3], "scout_1": [1, 2, *[0, 1, 3] * 5]}
        return itertools.cycle(moves.get(agent, [0, 1, 1]))

    env, expected, returns = Skirmish(), defaultdict(list), []
    scripts = {agent: script(agent) for agent in env.possible_agents}
    for _ in range(40):
        (seen, infos), totals = env.reset(), defaultdict(float)
        while env.agents:
            masks = {agent: infos[agent].get("action_mask", [1, 1]) for agent in env.agents}
            actions = {a: next(m for m in scripts[a] if masks[a][m]) for a in env.agents}
            after, rewards, dead, cut, infos = env.step(actions)
            for a, action in actions.items():
                ends = (dead[a], cut[a] and not dead[a], None if dead[a] else after[a].tolist())
                expected[a].append((seen[a].tolist(), action, rewards[a], *ends))
            for agent, reward in rewards.items():
                totals[agent] += reward
            seen = after
        returns.append(np.mean(list(totals.values())))

    spec = alone(SKIRMISH, env.possible_agents)
    found = record(spec, scripted(spec, script), 120)
    for agent in env.possible_agents:
        steps = steps_of(found[f"p{agent}"], "observation")
        assert len(steps) >= 40
        assert steps == expected[agent][: len(steps)]
    assert {step[3:5] for step in expected["scout_1"][:40]} == {(0, 0), (1, 0), (0, 1)}
    totals = sorted(episode.total for episode in episodes_of(found))
    assert len(totals) >= 15
    assert totals == pytest.approx(sorted(returns[: len(totals)]))


@pytest.mark.parametrize(
    ("env_id", "make", "part", "first"),
    [(TICTACTOE, tictactoe_v3.env, "observation.observation", 0), (NIM, Nim, "observation", 1)],
)
def test_in_a_turn_based_game_a_reward_goes_to_the_move_that_earned_it(env_id, make, part, first):
    env, expected = make(), defaultdict(list)
    agents = env.possible_agents

    def script(agent):
        random = np.random.default_rng(list(map(str, agents)).index(str(agent)))
        return iter(lambda: int(random.integers(env.action_space(agents[0]).n)), None)

    scripts = {agent: script(agent) for agent in agents}
    for _ in range(100):
        env.reset()
        last = {}
        for agent in env.agent_iter():
            seen, reward, has_ended, _, _ = env.last()
            mask, board = (
                (seen["action_mask"], seen["observation"]) if not first else ([1] * 3, seen)
            )
            board = np.ravel(board).tolist()
            if agent in last:
                following = None if has_ended else board
                expected[agent].append((*last[agent], reward, has_ended, False, following))
            if not has_ended:
                last[agent] = (board, next(move for move in scripts[agent] if mask[move]))
            env.step(None if has_ended else last[agent][1] + first)

    spec = alone(env_id, agents)
    found = record(spec, scripted(spec, script), 300)
    for agent in agents:
        steps = steps_of(found[f"p{agent}"], part)
        assert len(steps) >= 120
        assert steps == expected[agent][: len(steps)]
        assert {-1, 1} <= {step[2] for step in steps if step[3]}
    assert {episode.total for episode in episodes_of(found)} == {0}


@pytest.mark.parametrize(
    "settings",
    [
        ("network.memory=lstm", "env.frame_stack=2"),
        ("env.frame_stack=3", "env.global_state=true"),
    ],
)
def test_the_learner_finds_the_probabilities_that_the_actor_had(settings):
    job = make_job(SKIRMISH, "actor.envs=3", *SMALL, *settings)
    models = {name: make_model(own) for name, own in job.policies.items()}
    for model in models.values():
        scramble(model.policy, 0)
    found = record(job.spec, {k: LocalInference(m.policy, 0) for k, m in models.items()}, 60)
    assert list(models) == ["scout", "medic"]
    for name, model in models.items():
        batch = as_batch(job.spec.policies[name], found[name])
        assert batch.starts.any()
        torch.testing.assert_close(predict_all(model, batch).log_probs, batch.log_probs)


def test_only_the_critic_sees_the_global_state():
    job = make_job(SKIRMISH, "env.global_state=true", "actor.envs=2", *SMALL)
    models = {name: make_model(own) for name, own in job.policies.items()}
    found = record(job.spec, {k: LocalInference(m.policy, 0) for k, m in models.items()}, 30)
    batch = as_batch(job.spec.policies["scout"], found["scout"])
    assert torch.equal(batch.fields["global_state"][..., 0], batch.fields["observation"][..., 1])
    before = predict_all(models["scout"], batch)
    batch.fields["global_state"] += 1
    after = predict_all(models["scout"], batch)
    assert torch.equal(before.log_probs, after.log_probs)
    assert (before.values != after.values).all()


def test_the_pools_moves_are_played_but_never_recorded():
    spec = make_job(
        NIM, "self_play={current_share: 0, random_opening: 0}", "actor.envs=4", *SMALL
    ).spec
    (name, own), *_ = spec.policies.items()

    def always(move):
        policy = make_policy(own, CPU)
        policy.action_head.bias.data[move] = 100
        return policy.state_dict()

    tensors = always(2) | {OFFERED_OPPONENT: {"number": 7, "weights": always(0)}}
    found = record(spec, local_policies(spec, tensors), 100)
    steps = steps_of(found[name], "observation")
    assert {step[1] for step in steps} == {2}
    assert {step[0][0] for step in steps} == {10, 6, 2, 9, 5, 1}  # as first, and as second
    assert {(e.metrics["opponent"], e.metrics["pool_score"]) for e in episodes_of(found)} == {
        (7, 1)
    }


def test_a_game_against_a_stand_in_is_not_rated():
    spec = make_job(NIM, "self_play={current_share: 0}", "actor.envs=4", *SMALL).spec
    weights = make_policy(*spec.policies.values(), CPU).state_dict()
    policies = local_policies(spec, weights | {OFFERED_OPPONENT: {"number": 7, "weights": weights}})
    policies.get("shared", 7).version = 9  # as a restarted inference role answers
    episodes = [
        e for e in episodes_of(record(spec, policies, 100)) if e.metrics["episode_length"] > 2
    ]
    assert len(episodes) > 20
    assert sum("pool_score" in episode.metrics for episode in episodes) < len(episodes) / 10


def test_a_random_opening_is_not_recorded_and_the_episode_begins_after_it():
    settings = ("self_play.current_share=0.999999", "network.memory=lstm", "env.frame_stack=2")
    job = make_job(NIM, *settings, "actor.envs=4", *SMALL)
    ((name, own),) = job.policies.items()
    model = make_model(own)
    scramble(model.policy, 0)
    model.policy.action_head.bias.data[2] = 100
    found = record(job.spec, local_policies(job.spec, model.policy.state_dict()), 200)[name]
    assert {move for each in found for move in each["action"]} == {2}
    assert len({each["observation"][-2].item() for each in found}) == 10  # 4 with no opening

    model.policy.action_head.bias.data[2] = 0
    found = record(job.spec, local_policies(job.spec, model.policy.state_dict()), 200)[name]
    batch = as_batch(own.spec, found)
    torch.testing.assert_close(predict_all(model, batch).log_probs, batch.log_probs)


def test_a_game_that_fails_is_cut_off_where_it_stood_and_not_counted(caplog):
    spec = alone(SKIRMISH, Skirmish.possible_agents)
    spec.env.args["fails_at"] = (2, 2)
    found = record(spec, scripted(spec, lambda _: itertools.repeat(0)), 40)
    steps = steps_of(found["pscout_0"], "observation")
    assert steps[8] == ([0, 1, 0], 0, 0, False, True, [0, 1, 0])
    assert steps[9][0] == [1, 0, 0]
    assert {episode.metrics["episode_length"] for episode in episodes_of(found)} == {7}
    assert "the simulator fell over" in caplog.text


def test_an_agent_that_was_not_announced_is_named():
    spec = alone(SKIRMISH, Skirmish.possible_agents)
    spec.env.args["stranger"] = True
    with pytest.raises(HeadraceError, match="'stranger' joined the game, but is not in"):
        record(spec, scripted(spec, lambda _: itertools.repeat(0)), 5)
