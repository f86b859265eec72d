"""`learner.fixed_lag`: the same weights, bit for bit, however fast the actors run."""

import pytest
from rollouts import make_job
from support import read_json_lines, wait_until

from headrace.core.errors import ConfigError
from headrace.runs.checkpoints import find_checkpoint

RUN = (
    *("train", "--env=toy_envs:Dawdling-v0", "--actors=2", "--set=actor={envs: 2, unroll: 8}"),
    "--set=algorithm={batch_steps: 64, minibatch_steps: 32, optimizer: muon}",
)


@pytest.mark.slow
@pytest.mark.parametrize(("lag", "ranks"), [(1, 1), (0, 2)])
def test_a_slow_actor_changes_nothing(headrace, tmp_path, lag, ranks):
    flags = (f"--set=learner.fixed_lag={lag}", f"--learners={ranks}", "--set=updates=8")
    flags += ("--set=curriculum=[{args: {sutton_barto_reward: true}, at_steps: 256}]",)
    flags += ("--set=learner.straggler_seconds=0.01",)
    runs = [
        headrace(*RUN, *flags, "--out=quick"),
        headrace(*RUN, *flags, "--out=slow", DAWDLER=str(tmp_path / "dawdler")),
    ]
    assert [run.wait(110) for run in runs] == [0, 0], runs[0].output + runs[1].output
    assert (tmp_path / "dawdler").exists()
    quick, slow = (find_checkpoint(tmp_path / name, "last") for name in ("quick", "slow"))
    assert quick.tensors == slow.tensors
    assert quick.state.counters.recent_returns == slow.state.counters.recent_returns != []
    lags = [row["policy_lag"] for row in read_json_lines(tmp_path / "slow/metrics.jsonl")]
    assert lags == [0, lag, lag, lag] * 2  # a stage begins with its own weights


@pytest.mark.slow
def test_self_play_repeats(headrace, tmp_path):
    flags = ("--env=pettingzoo:toy_games:Nim", "--set=learner.fixed_lag=1", "--set=updates=4")
    for name in ("one", "other"):
        assert headrace("train", *flags, f"--out={name}").wait() == 0
    one, other = (find_checkpoint(tmp_path / name, "last") for name in ("one", "other"))
    assert one.tensors == other.tensors


def test_a_game_keeps_its_lag_on_two_shards(serve, headrace, tmp_path):
    (tmp_path / "job.yaml").write_text(
        "env: {id: 'pettingzoo:toy_games:Nim'}\nupdates: 5\nlearner: {fixed_lag: 1}\n"
        "actor: {count: 2, envs: 2, unroll: 8}\nalgorithm: {batch_steps: 64, minibatch_steps: 32}"
    )
    shards = ("--replay", ",".join(serve("job.yaml").address for _ in range(2)))
    learner = headrace("learner", "job.yaml", *shards, "--out=run")
    for _ in range(2):
        headrace("actor", *shards, "--allow-import=toy_games")
    assert learner.wait(90) == 0, learner.output
    rows = read_json_lines(tmp_path / "run/metrics.jsonl")
    assert [row["steps"] for row in rows] == [64, 128, 192, 256, 320]


@pytest.mark.slow
def test_an_actor_that_is_replaced_ends_the_run_with_a_checkpoint(headrace, tmp_path):
    run = headrace(*RUN, "--set=learner.fixed_lag=1", "--out=run")
    wait_until(lambda: len(read_json_lines(tmp_path / "run/metrics.jsonl")) > 2, 60)
    run.children()["actor"][0].kill()
    assert run.wait() == 1
    assert "learner.fixed_lag cannot be kept" in run.output
    assert find_checkpoint(tmp_path / "run", "last").state.counters.updates > 2


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("algorithm=dqn", "dqn draws from a buffer"),
        ("algorithm.batch_steps=256", r"multiple of actor.count x actor.envs x actor.unroll"),
        ("replay.on_full=drop-oldest", "must lose nothing"),
        ("replay.max_policy_lag=3", "does not apply with learner.fixed_lag"),
        ("learner.fixed_lag=2", "learner.fixed_lag"),
    ],
)
def test_what_cannot_be_repeated_is_refused(setting, said):
    with pytest.raises(ConfigError, match=said):
        make_job("CartPole-v1", "learner.fixed_lag=0", setting)
