"""SAC against Haarnoja et al. (2018), "Soft Actor-Critic Algorithms and Applications"."""

import copy

import gymnasium
import pytest
import torch
from oracles import assert_follows, gradient_of, one_update, rest_of_episode
from rollouts import as_batch, flat_weights, make_job, make_model, play, update
from support import read_json_lines
from torch import distributions
from torch.nn.functional import cross_entropy

from headrace.agents.sac.agent import squashed_gaussian
from headrace.api import load_policy
from headrace.core.errors import ConfigError
from headrace.nets.normalization import measuring_statistics
from headrace.runs.checkpoints import restore_newest
from headrace.runs.progress import Counters

NOISE = torch.tensor([0.7, -0.4])
SMALL = ("algorithm={type: sac, batch_steps: 32, minibatch_steps: 32}", "network.hidden=8")


def test_the_squashed_gaussians_density_is_that_of_a_change_of_variables():
    mean, log_deviation, noise = torch.randn(3, 50, 2, generator=torch.manual_seed(0)).double() / 2
    actions, log_probs = squashed_gaussian(mean, log_deviation, noise)
    gaussian = distributions.Normal(mean, log_deviation.exp())
    squashed = distributions.TransformedDistribution(gaussian, distributions.TanhTransform())
    torch.testing.assert_close(log_probs, squashed.log_prob(actions).sum(1))
    assert squashed_gaussian(mean.float() + 50, log_deviation, noise)[1].isfinite().all()


@pytest.mark.parametrize("critic", ["plain", "layer_norm"])
def test_the_three_losses_and_their_gradients_are_the_papers(monkeypatch, critic):
    model, steps, run = one_update(
        "toy_envs:CountingBox-v0",
        f"algorithm={{type: sac, critic: {critic}, n_step: 1, optimizer: adam}}",
    )
    monkeypatch.setattr(torch, "randn_like", NOISE.expand_as)
    agent = model.agent
    alpha = agent.log_temperature.exp().detach().requires_grad_()

    def sample(x):
        """Equations 8 and 21."""
        mean, log_deviation = agent.policy.actor({"observation": x[None]})[0].chunk(2)
        gaussian = distributions.Normal(mean, log_deviation.clamp(-10, 2).exp())
        u = (mean + gaussian.scale * NOISE).double()
        return u.tanh().float(), (gaussian.log_prob(u) - (1 - u.tanh() ** 2).log()).sum().float()

    def q(critics, x, action):
        return [critic({"observation": x[None]}, action[None])[0, 0] for critic in critics]

    j_q, j_pi, j_alpha = [], [], []
    for step in steps:
        action, log_pi = sample(step.x_next)
        soft_value = min(q(agent.targets, step.x_next, action)) - alpha * log_pi  # equation 3
        y = step.reward + (0 if step.terminated else 0.9 * soft_value.item())
        j_q.append(sum(0.5 * (value - y) ** 2 for value in q(agent.critics, step.x, step.action)))
        action, log_pi = sample(step.x)
        j_pi.append(alpha * log_pi - min(q(agent.critics, step.x, action)))  # equation 9
        j_alpha.append(-alpha * log_pi - alpha * -2)  # equation 18
    j_q, j_pi, j_alpha = (torch.stack(terms).mean() for terms in (j_q, j_pi, j_alpha))
    for_critics = gradient_of(j_q, list(agent.critics.parameters()))
    for_actor = gradient_of(j_pi, list(agent.policy.parameters()))
    for_temperature = gradient_of(j_alpha, [alpha])

    metrics = run()
    assert metrics["loss/critic"] == pytest.approx(j_q.item(), rel=1e-4)
    assert metrics["policy_loss"] == pytest.approx(j_pi.item(), rel=1e-4)
    assert_follows(model.optimizations["critic"], for_critics)
    assert_follows(model.optimizations["actor"], torch.cat((for_actor, for_temperature)))


def test_the_categorical_critics_learn_n_step_targets_and_guide_the_actor(monkeypatch):
    model, steps, run = one_update(
        "toy_envs:CountingBox-v0", "algorithm={type: sac, optimizer: adam}"
    )
    monkeypatch.setattr(torch, "randn_like", NOISE.expand_as)
    agent = model.agent
    critics, targets = copy.deepcopy(agent.critics), copy.deepcopy(agent.targets)
    metrics = run()
    atoms, scale = torch.linspace(-5, 5, 101), agent.values.scale
    alpha = agent.log_temperature.exp().item()
    seen, taken, following = (
        torch.stack([getattr(step, name) for step in steps]) for name in ("x", "action", "x_next")
    )

    def lower_of_two(networks, observations):
        """Returns the distributions with the lower mean, and the entropy bonuses."""
        inputs = {"observation": observations}
        actions, log_pi = agent.policy(inputs)
        first, second = (each.eval()(inputs, actions).softmax(1) for each in networks)
        return first.where((first @ atoms < second @ atoms)[:, None], second), -alpha * log_pi

    with measuring_statistics(targets):  # on one step of each trajectory
        targets({"observation": seen[::7]}, taken[::7])
    with torch.no_grad():
        next_returns, bonuses = lower_of_two(targets, following)
    wanted = torch.zeros(len(steps), 101)
    for start in range(len(steps)):
        ahead = rest_of_episode(steps, start)[:3]
        reward = sum(
            0.9**k * (scale * step.reward + 0.9 * bonuses[start + k] * ~step.terminated)
            for k, step in enumerate(ahead)
        )
        moved = (reward + 0.9 ** len(ahead) * ~ahead[-1].terminated * atoms).clamp(-5, 5)
        shares = (1 - (moved - atoms[:, None]).abs() / 0.1).clamp(min=0)  # Bellemare's equation 7
        wanted[start] = shares @ next_returns[start + len(ahead) - 1]
    j_q = sum(cross_entropy(critic({"observation": seen}, taken), wanted) for critic in critics)
    assert metrics["loss/critic"] == pytest.approx(j_q.item(), rel=1e-4)
    assert_follows(model.optimizations["critic"], gradient_of(j_q, list(critics.parameters())))
    returns, bonuses = lower_of_two(critics, seen)
    j_pi = -(returns @ atoms + bonuses).mean()
    assert metrics["policy_loss"] == pytest.approx(j_pi.item(), rel=1e-3)


@pytest.mark.parametrize(("env", "n"), [("Pendulum-v1", 1), ("toy_envs:CountingBox-v0", 3)])
def test_targets_take_three_steps_by_default_only_where_episodes_terminate(env, n):
    def loss(n_step):
        job = make_job(env, *SMALL, f"algorithm.n_step={n_step}")
        model = make_model(job)
        return update(model, job, play(job.spec, model.policy, 1).trajectories[:2])["value_loss"]

    assert loss("null") == loss(n) != loss(4 - n)


def test_the_size_of_rewards_does_not_matter_and_weights_keep_unit_norm():
    job = make_job("Pendulum-v1", *SMALL, "algorithm.optimizer=adam")
    played = play(job.spec, make_model(job).policy, 1).trajectories[:2]
    agents, values = [], []
    for factor in (2.0**-20, 2.0**20):
        model = make_model(job)
        scaled = [t | {k: t[k] * factor for k in ("reward", "discounted_return")} for t in played]
        values.append(update(model, job, scaled)["action_value"] / factor)
        agents.append(model.agent)
    assert values[0] == pytest.approx(values[1])
    torch.testing.assert_close(*(flat_weights(agent.critics) for agent in agents))
    norms = [w.norm(dim=1) for w in agents[0].critics.parameters() if w.ndim == 2]
    torch.testing.assert_close(torch.cat(norms), torch.ones(2 * (8 + 8 + 101)))


@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_the_critics_train_the_recurrent_core_that_actors_run(memory):
    job = make_job("Pendulum-v1", *SMALL, f"network={{memory: {memory}, memory_size: 4}}")
    model = make_model(job)
    policy, played = model.policy, play(job.spec, model.policy, 2)
    seen = {"observation": torch.ones(2, 3)}
    decision = policy.act(seen, torch.randn(2, job.spec.network.state_size), greedy=True)
    assert not torch.allclose(*decision.actions["action"])
    assert not torch.allclose(*decision.state)
    before = flat_weights(policy.memory), flat_weights(policy.actor)
    update(model, job, played.trajectories[-2:], Counters(updates=1))  # not the actor's turn
    assert not torch.equal(flat_weights(policy.memory), before[0])
    assert torch.equal(flat_weights(policy.actor), before[1])


def test_targets_follow_by_tau_and_the_actor_waits_its_turn():
    own = "algorithm={critic: plain, tau: 0.5, policy_delay: 4, minibatch_steps: 16}"
    job = make_job("Pendulum-v1", *SMALL, own)
    model = make_model(job)
    agent, trajectories = model.agent, play(job.spec, model.policy, 1).trajectories[:2]
    for updates, does_actor_step in enumerate([True, False, True]):
        policy, targets = flat_weights(agent.policy.actor), flat_weights(agent.targets)
        update(model, job, trajectories, Counters(updates=updates))
        expected = 0.25 * targets + 0.75 * flat_weights(agent.critics)  # for two steps
        torch.testing.assert_close(flat_weights(agent.targets), expected, atol=1e-7, rtol=0)
        assert torch.equal(flat_weights(agent.policy.actor), policy) != does_actor_step


def test_it_takes_images_with_stacked_frames_and_a_dict_of_actions():
    job = make_job("toy_envs:Camera-v0", *SMALL, "env.frame_stack=2")
    model = make_model(job)
    before = flat_weights(model.policy.actor.encoder)
    metrics = update(model, job, play(job.spec, model.policy, 1).trajectories[:2])
    assert job.spec.network.type == "nature"
    assert (metrics["optimizer_steps"], metrics["skipped_steps"]) == (2, 0)
    assert not torch.equal(flat_weights(model.policy.actor.encoder), before)


@pytest.mark.parametrize(
    ("env_id", "setting", "said"),
    [
        ("CartPole-v1", "seed=0", "SAC needs Box actions"),
        ("Pendulum-v1", "algorithm.clip=0.1", "clip does not apply to sac"),
    ],
)
def test_what_it_cannot_train_is_refused(env_id, setting, said):
    with pytest.raises(ConfigError, match=said):
        make_job(env_id, "algorithm=sac", setting)


@pytest.mark.slow
def test_a_run_keeps_its_ratio_on_two_ranks(headrace, tmp_path):
    """tests/test_formats.py resumes a run of SAC and one of DQN."""
    folder = tmp_path / "run"
    flags = ("--env=Pendulum-v1", "--set=algorithm=sac", "--set=network.hidden=16", "--out=run")
    run = headrace("train", *flags, "--set=updates=16", "--learners=2")
    assert run.wait(100) == 0, run.output
    rows = read_json_lines(folder / "metrics.jsonl")
    assert 80 < 4096 * len(rows) / (rows[-1]["steps"] - 64 * 16) < 180
    assert rows[-1]["action_value"] < -2
    assert restore_newest(folder).state.format == 2
    env = gymnasium.make("Pendulum-v1")
    assert load_policy(folder).act(env.reset(seed=0)[0]) in env.action_space


@pytest.mark.parametrize(("preferred", "cloning", "weight"), [(1, 0, 0.1), (-1, 0, 0), (-1, 2, 2)])
def test_the_actor_imitates_what_the_critics_prefer_and_at_first_all(preferred, cloning, weight):
    job = make_job("Pendulum-v1", *SMALL, "actor={envs: 2, unroll: 16}", "algorithm.critic=plain")
    agent = make_model(job).agent
    batch = as_batch(job.spec, play(job.spec, agent.policy, 1).trajectories)
    steps = batch.all_steps()
    batch.actions["action"][:] = 1
    agent.critics.forward = lambda _, actions, *rest: (preferred * actions + 5).expand(2, -1, -1)

    def losses(demonstrated):
        batch.demonstrated = demonstrated
        torch.manual_seed(0)
        return agent._actor_loss(batch, cloning, steps)

    plain, shown = losses(None), losses(torch.tensor([[True], [False]]).expand(2, 16))
    greedy, _ = agent.policy(agent._inputs(batch.observations(steps)), greedy=True)
    expected = weight * plain["action_value"].mean() * (greedy[:, 0] - 1) ** 2
    expected[16:] = 0
    torch.testing.assert_close(shown["loss"] - plain["loss"], expected)
