import contextlib
import csv
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from rollouts import CPU, make_job, make_model, play, through_codec
from support import is_balanced

from headrace.actor.recorders import Trajectory
from headrace.actor.rollout import Experience
from headrace.actor.sender import Sender
from headrace.api import train
from headrace.core.errors import ConfigError
from headrace.core.stopping import Stop
from headrace.experiment.config import replay_config
from headrace.learner import demonstrations as module
from headrace.learner.batches import NO_KEY, Validator, make_rank_batch
from headrace.learner.demonstrations import Demonstrations
from headrace.learner.placement import Placement
from headrace.learner.ranks import Ranks
from headrace.offline.demonstrations import to_trajectories
from headrace.offline.episodes import Episode
from headrace.runs.progress import Counters

SMALL = ("algorithm=dqn", "network.hidden=8", "actor={envs: 1, unroll: 4}")
COLUMNS = "observations: [a, b, c], actions: action, episode: episode, terminated: done"


def counting_episodes(actions):
    """Yields the episodes that `Counting` has for these actions."""
    env = gymnasium.make("toy_envs:Counting-v0")
    actions = iter(actions)
    with contextlib.suppress(StopIteration):
        while True:
            frames, steps = [env.reset()[0]], []
            while not (steps and any(steps[-1][2:])):
                action = next(actions)
                frame, reward, terminated, truncated, _ = env.step(action)
                frames.append(frame)
                steps.append((action, np.float32(reward), terminated, truncated))
            taken, *others = map(np.array, zip(*steps, strict=True))
            yield Episode({"observation": np.array(frames)}, {"action": taken}, *others)


@pytest.mark.parametrize(
    "settings", [[], ["env.frame_stack=3", "network.memory=gru", "actor.burn_in=2"]]
)
def test_an_agent_reads_the_same_from_a_recording_as_from_an_actor(settings):
    job = make_job("toy_envs:Counting-v0", *SMALL, *settings)
    recorded = play(job.spec, make_model(job).policy, 6).trajectories
    episodes = counting_episodes(np.concatenate([fields["action"] for fields in recorded]))
    cut = list(to_trajectories(episodes, job.spec, {}))
    assert len(cut) == len(recorded)
    for fields in cut:
        fields |= {"run": recorded[0]["run"], "actor": recorded[0]["actor"]}
    hosts = (Validator(job.spec, 1).validate(through_codec(each)) for each in (cut, recorded))
    ours, theirs = (make_rank_batch(host, job.spec, CPU).trajectories for host in hosts)
    steps = ours.all_steps()
    np.testing.assert_equal(
        as_arrays(ours.transitions(steps)), as_arrays(theirs.transitions(steps))
    )
    assert ours.truncated.equal(theirs.truncated)
    assert ours.fields["discounted_return"].allclose(theirs.fields["discounted_return"])
    if settings:
        for name in ("burn_in_steps", "burn_in_observation"):
            assert ours.fields[name].any()
            assert ours.fields[name].equal(theirs.fields[name])


def as_arrays(transitions):
    return [
        {k: v.numpy() for k, v in each.items()} if isinstance(each, dict) else each.numpy()
        for each in transitions
    ]


def test_the_last_trajectory_is_filled_with_real_steps():
    spec = make_job("toy_envs:Counting-v0", *SMALL, "actor.unroll=8").spec
    (fields,) = to_trajectories(counting_episodes([1, 2, 3]), spec, {})
    assert fields["action"].tolist() == [1, 2, 3, 1, 2, 3, 1, 2]
    assert fields["terminated"].tolist() == [0, 0, 1, 0, 0, 1, 0, 0]
    assert fields["observation"][:, 1].tolist() == [0, 1, 2, 0, 1, 2, 0, 1, 2]


def write_log(path, reward, episodes=10):
    """Writes episodes of four steps, whose rewards are all `reward`."""
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["episode", "a", "b", "c", "action", "reward", "done"])
        for episode, time in np.ndindex(episodes, 4):
            table.writerow([episode, episode, time, 0, time, reward, int(time == 3)])
    return f"demonstrations={{path: {path}, reward: reward, {COLUMNS}}}"


@pytest.fixture
def mixing(cleanup, monkeypatch):
    """Returns a function that gives a mixed batch each time that it is called."""
    monkeypatch.setattr(module, "_CHECK_SECONDS", 0)

    def mixing(client, job, trajectories=None):
        ranks = Ranks(Placement(), CPU, Stop(), 60)
        state = SimpleNamespace(job=job, spec=job.spec, client=client, ranks=ranks)
        mixer = Demonstrations(state, job.demonstrations, 16)
        cleanup.callback(mixer.close)
        trajectories = trajectories or play(job.spec, make_model(job).policy, 16).trajectories

        def mixed():
            own = Validator(job.spec, 1).validate(through_codec(trajectories))
            own.fixed |= {"key": np.arange(16), "frequency": np.full((16, 1), 1024.0)}
            return make_rank_batch(mixer.mix_into(own, Stop()), job.spec, CPU)

        return mixed

    return mixing


@pytest.mark.slow
def test_a_recording_fills_its_share_through_a_resume_a_new_recording_and_a_lost_server(
    serve, connect, mixing, tmp_path
):
    def job_with(reward, *settings):
        log = write_log(tmp_path / f"{reward}.csv", reward)
        return make_job("toy_envs:Counting-v0", *SMALL, log, *settings)

    def rewards_shown(batch):
        return batch.trajectories.rewards[batch.keys == NO_KEY, 0].tolist()

    flags = ("--set=algorithm=dqn", "--set=demonstrations=anything")
    server = serve(*flags)
    client = connect(server)
    job = job_with(-7, "demonstrations.share=0.25")
    batch = mixing(client, job)()
    assert (rewards_shown(batch), len(batch.trajectories)) == ([-7] * 4, 16)
    assert (batch.mean_version, batch.trajectories.least_frequency) == (1, 1024)
    assert batch.trajectories.demonstrated.equal(batch.trajectories.rewards == -7)
    transitions = batch.trajectories.transitions(batch.trajectories.all_steps())
    own = transitions.rewards > 0  # the last observations of those that stay are still theirs
    times = (each["observation"][own, 1] for each in (transitions[0], transitions[-1]))
    assert (next(times) + 1).equal(next(times))
    assert make_model(job).update(batch.trajectories, [16], Counters())["skipped_steps"] == 0

    mixing(client, job)()
    assert client.stats()["demonstrations"].accepted == 10

    mixed = mixing(client, job_with(-9))
    shown = [rewards_shown(mixed()) for _ in range(40)]
    assert {reward for each in shown for reward in each} == {-9}
    assert len(shown[-1]) == 8

    server.destroy()
    serve(*flags, listen=server.address)
    assert [rewards_shown(mixed()) for _ in range(3)][-1] == [-9] * 8
    table = client.stats()["demonstrations"]
    assert (table.accepted, is_balanced(table)) == (10, True)


@pytest.mark.slow
def test_a_recording_that_does_not_fit_is_refused(serve, connect, mixing, tmp_path):
    server = serve("--set=algorithm=dqn", "--set=demonstrations={path: any, max_bytes: 50kB}")
    job = make_job("toy_envs:Counting-v0", *SMALL, write_log(tmp_path / "log.csv", 1, 200))
    with pytest.raises(ConfigError, match=r"Raise demonstrations\.max_bytes"):
        mixing(connect(server), job)()


def test_overridden_trajectories_join_and_until_then_nothing_waits(serve, connect, mixing):
    spaces = "observation_space: {type: box, low: 0, high: 99, shape: [3]}"
    remote = f"env={{{spaces}, action_space: {{type: discrete, n: 4}}}}"
    job = make_job("remote", remote, *SMALL, "demonstrations.overrides=true")
    local = make_job("toy_envs:Counting-v0", *SMALL)
    trajectories = play(local.spec, make_model(local).policy, 16).trajectories
    for number, fields in enumerate(trajectories):
        fields["overridden"] = np.array([False, number == 5, False, False])
    client = connect(serve("--set=algorithm=dqn", "--set=demonstrations.overrides=true"))
    mixed = mixing(client, job, trajectories)
    assert NO_KEY not in mixed().keys
    with contextlib.closing(Sender(client, job.spec, Stop())) as sender:
        sender.send_now(Experience([Trajectory("", 0, fields) for fields in trajectories], []))
    assert [client.stats()[name].accepted for name in ("default", "demonstrations")] == [16, 1]
    batch = next(batch for batch in (mixed() for _ in range(2000)) if NO_KEY in batch.keys)
    demonstrated = batch.trajectories.demonstrated
    assert demonstrated[batch.keys == NO_KEY].tolist() == [[False, True, False, False]] * 2
    assert demonstrated.sum() == 2


def test_their_table_never_evicts():
    raw = {"algorithm": {"type": "sac"}, "demonstrations": {"path": "log.csv"}}
    table = replay_config(raw).all_tables["demonstrations"]
    assert (table.evicts, table.sample_limit, table.samples_per_insert) == (False, None, None)


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("algorithm=ppo", "ppo has none"),
        ("demonstrations.reward=null", r"demonstrations\.reward"),
        ("demonstrations.observations=[a, b]", "observations"),
        ("demonstrations.overrides=true", "only outside simulators"),
        ("demonstrations.path=missing.csv", "no such file"),
        ("demonstrations.share=1", "less than 1"),
    ],
)
def test_demonstrations_that_cannot_be_used_are_refused_at_once(setting, said, tmp_path):
    with pytest.raises(ConfigError, match=said):
        make_job("toy_envs:Counting-v0", *SMALL, write_log(tmp_path / "log.csv", 1), setting)


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.timeout(300)
def test_two_ranks_train_on_a_recording_of_a_goal_task_and_resume(tmp_path):
    settings = {"env": "toy_goals:Clock", "algorithm": "sac", "network": {"hidden": 16}}
    recording = train(**settings, updates=1, out=tmp_path / "teacher").record(episodes=5)
    run = train(
        **settings, demonstrations=recording, learner={"count": 2}, updates=3, out=tmp_path / "run"
    ).train_more(200)
    assert len(run.metrics) > 3
    assert {row["demonstration_share"] for row in run.metrics} == {0.5}
