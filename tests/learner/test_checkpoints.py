"""Saving and resuming, with the real learner on a real server, and this test as its actor."""

import concurrent.futures
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from rollouts import CPU, make_job, play
from support import ROOT, read_json_lines, wait_until

from headrace.agents.factory import make_policy
from headrace.agents.spec import RunSpec, is_finished
from headrace.api import load_policy
from headrace.core.errors import ConfigError, HeadraceError
from headrace.core.stopping import Stop
from headrace.core.vitals import Vitals
from headrace.learner.callbacks import checkpoints
from headrace.learner.callbacks import checkpoints as saver
from headrace.learner.main import run_learner
from headrace.learner.model import Model
from headrace.learner.placement import Placement
from headrace.learner.ranks import Ranks
from headrace.runs.checkpoints import find_checkpoint, read_checkpoint, restore_newest
from headrace.runs.folder import append_warning, checkpoints_in

SETTINGS = (
    *("actor={envs: 4, unroll: 8}", "algorithm={batch_steps: 32, minibatch_steps: 16}"),
    "algorithm.learning_rate={start: 1e-2, end: 1e-3, steps: 200}",
    "algorithm.entropy_weight={start: 0.1, end: 0, steps: 200}",
    "network={hidden: 4, normalize_observations: true}",
    "checkpoint.every_updates=1",
    "learner.threads=1",  # sums round otherwise with another number
)


@pytest.fixture
def learn(serve, connect, tmp_path):
    """Trains up to update `until`. Update n always gets the same batch, but for `spoil`."""
    server = serve()

    def learn(name, until, *settings, done=0, spoil=lambda update, trajectories: trajectories):
        folder = tmp_path / name
        folder.mkdir(exist_ok=True)
        settings = (*SETTINGS, f"steps={32 * until}", *settings)
        job = make_job("CartPole-v1", *settings, folder=folder, resume=bool(done))
        played = fixed_batches(job.spec, until)
        client, stop, published = connect(server), Stop(), []
        version = client.weights_version()
        with concurrent.futures.ThreadPoolExecutor(1) as thread, connect(server) as theirs:
            running = thread.submit(
                run_learner, job, Placement(), theirs, stop, lambda _: None, Vitals()
            )
            try:
                for update in range(done, until):
                    if not (weights := newer_weights(client, version, running)):
                        break
                    version, spec = weights.version, RunSpec.from_metadata(weights.metadata)
                    published.append((spec, safetensors.torch.load(weights.data)))
                    stamp = {"run": np.array([spec.first_version]), "stage": np.array([spec.stage])}
                    with client.writer("default") as writer:
                        for trajectory in spoil(update, [t | stamp for t in played[update]]):
                            writer.put(trajectory, steps=8)
                running.result(30)
            finally:
                stop.request("the test is over")
                learn.published, learn.last = published, client.weights()
        return folder

    return learn


def fixed_batches(spec, count):
    torch.manual_seed(5)
    played = play(spec, make_policy(spec, CPU), count).trajectories
    return [played[start : start + 4] for start in range(0, len(played), 4)]


def newer_weights(client, version, running):
    while not running.done():
        try:
            return client.weights(newer_than=version, timeout=0.2)
        except TimeoutError:
            continue
    return None


def steps_saved(folder):
    return [int(path.name) for path in checkpoints_in(folder)]


@pytest.mark.parametrize(
    "settings",
    [
        ["curriculum=[{args: {sutton_barto_reward: true}, at_steps: 64}]"],
        ["algorithm={type: impala, optimizer: muon}", "network={memory: lstm, memory_size: 4}"],
        ["network={type: 'toy_parts:Normed', hidden: null}"],
        ["network={type: 'toy_parts:Hoarder', hidden: null}"],
    ],
)
def test_n_updates_a_restart_and_n_more_equal_2n(learn, settings):
    unbroken = learn("unbroken", 6, *settings)
    learn("broken", 3, *settings)
    broken = learn("broken", 6, *settings, done=3)
    one, other = (read_checkpoint(checkpoints_in(folder)[-1]) for folder in (unbroken, broken))
    assert one.tensors == other.tensors
    other.state.counters.origin = one.state.counters.origin  # it comes from the clock
    assert (one.state.counters, one.state.spec) == (other.state.counters, other.state.spec)
    assert [row["updates"] for row in read_json_lines(broken / "metrics.jsonl")] == [*range(1, 7)]
    assert learn.published[0][0].stage == ("curriculum" in settings[0])
    assert learn.published[0][0].first_update == 3
    assert is_finished(learn.last.metadata)


def with_returns(*returns):
    def spoil(update, trajectories):
        ended = np.full(25, returns[update], np.float32)
        return [trajectory | {"episode_return": ended} for trajectory in trajectories]

    return spoil


def test_the_last_checkpoints_and_the_best_are_kept(learn):
    folder = learn("run", 6, "checkpoint.keep=2", spoil=with_returns(1, 9, 3, 4, 5, 2))
    assert steps_saved(folder) == [64, 160, 192]
    assert steps_saved(learn("sparse", 5, "checkpoint.every_updates=2")) == [64, 128, 160]


def played_by_the_newest(*returns):
    """The returns of update n are those of the weights after update n - 1."""

    def spoil(update, trajectories):
        spoilt = with_returns(*returns)(update, trajectories)
        return [t | {"policy_version": np.full(8, t["run"][0] + update)} for t in spoilt]

    return spoil


def test_the_best_weights_are_those_that_earned_the_return(learn):
    folder = learn("run", 6, "checkpoint.keep=1", spoil=played_by_the_newest(1, 2, 9, 3, 3, 3))
    assert steps_saved(folder) == [64, 192]
    assert find_checkpoint(folder, "best").state.counters.updates == 2


def test_a_resumed_run_keeps_its_best_beside_one_that_only_looks_better(learn):
    spoil = played_by_the_newest(1, 2, 9, 3, 20, 1, 1)
    learn("run", 4, "checkpoint.keep=1", spoil=spoil)
    folder = learn("run", 7, "checkpoint.keep=1", done=4, spoil=spoil)
    assert find_checkpoint(folder, "best").state.counters.updates == 2


@pytest.mark.parametrize(
    ("returns", "saved"), [((1, 2, 9, 3, 3, 3), [64, 192]), ((1, 2, 3, 4, 5, 6), [192])]
)
def test_a_peak_between_checkpoints_is_saved_if_the_return_falls(
    learn, monkeypatch, returns, saved
):
    monkeypatch.setattr("headrace.learner.callbacks.best._COPY_PAUSE_FACTOR", 0)
    spoil = played_by_the_newest(*returns)
    folder = learn("run", 6, "checkpoint.every_updates=null", spoil=spoil)
    assert steps_saved(folder) == saved
    best = find_checkpoint(folder, "best")
    assert best.state.counters.steps == saved[0]
    assert (
        best.tensors == find_checkpoint(learn("short", saved[0] // 32, spoil=spoil), "last").tensors
    )
    assert json.loads((folder / "summary.json").read_text())["checkpoint"].endswith("192")


def test_a_stage_begins_at_its_return_and_the_target_counts_only_in_the_last(learn):
    stages = "curriculum=[{args: {max_episode_steps: 7}, at_return: 5}]"
    folder = learn("run", 6, stages, "target_return=4", spoil=with_returns(4, 6, 3, 4, 9, 9))
    assert [spec.env.args for spec, _ in learn.published[:4]] == [
        *({}, {}),
        *({"max_episode_steps": 7},) * 2,
    ]
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["reason"], summary["updates"]) == ("reached the target return of 4", 4)


def test_trajectories_from_before_a_resume_are_dropped_and_counted(learn):
    learn("run", 2)
    earlier = np.array([learn.published[0][0].first_version])

    def spoil(_, trajectories):
        return [trajectory | {"run": earlier} for trajectory in trajectories] + trajectories

    (*_, row) = read_json_lines(learn("run", 3, done=2, spoil=spoil) / "metrics.jsonl")
    assert (row["steps"], row["foreign_trajectories"]) == (96, 4)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-3] ^= 1
    path.write_bytes(data)


def test_damaged_checkpoints_are_named_and_the_last_good_one_is_used(learn, caplog):
    folder = learn("run", 5, "checkpoint.keep=5")
    saved = checkpoints_in(folder)
    expected = read_checkpoint(saved[-1]).tensors
    flip_a_bit(saved[4] / "optimizer.safetensors")
    (saved[3] / "policy.safetensors").unlink()
    (saved[2] / "state.json").write_text('{"format": 1, "sp')
    append_warning(folder, 160, 1.0, "lag", "Undone.")
    learn("run", 5, done=2)
    assert read_json_lines(folder / "warnings-undone.jsonl")[-1]["message"] == "Undone."
    for path, file in zip(saved[2:], ("state.json", "policy", "optimizer"), strict=True):
        assert f"damaged checkpoint {path}: {file}" in caplog.text
        assert path.with_suffix(".damaged").exists()
    assert read_checkpoint(saved[-1]).tensors == expected
    assert len(read_json_lines(folder / "metrics.jsonl")) == 5
    assert len(read_json_lines(folder / "metrics-undone.jsonl")) == 3
    for path in checkpoints_in(folder):
        flip_a_bit(path / "policy.safetensors")
    with pytest.raises(ConfigError, match="has no whole checkpoint"):
        restore_newest(folder)


def test_a_failed_checkpoint_ends_the_run_soon_and_the_last_is_still_tried(
    learn, monkeypatch, caplog, tmp_path
):
    faults, write = [OSError("the disk is full")], saver.write_checkpoint

    def flaky(checkpoint):
        if faults:
            raise faults.pop()
        write(checkpoint)

    monkeypatch.setattr(saver, "write_checkpoint", flaky)
    with pytest.raises(OSError, match="the disk is full"):
        learn("run", 19, "checkpoint.every_updates=10")
    (steps,) = steps_saved(tmp_path / "run")
    assert 320 < steps < 600
    assert f"{tmp_path}/run/checkpoints/000000000320: the disk is full" in caplog.text


def test_weights_that_are_not_finite_are_neither_published_nor_saved(learn, tmp_path):
    with pytest.raises(HeadraceError, match=r"'value_head\.bias' is no longer finite"):
        learn("run", 6, "algorithm=toy_parts:Vandal")
    assert steps_saved(tmp_path / "run") == [32, 64]
    assert safetensors.torch.load(learn.last.data)["value_head.bias"].isfinite()
    assert json.loads((tmp_path / "run/summary.json").read_text())["reason"].startswith("failed")


def test_gradients_that_stay_non_finite_end_the_run(learn, caplog):
    def spoil(update, trajectories):
        reward = np.full(8, 1 if update == 1 else 13, np.float32)
        return [trajectory | {"reward": reward} for trajectory in trajectories]

    poisoned = "algorithm={type: 'toy_parts:Poisoned', normalize_rewards: false}"
    with pytest.raises(HeadraceError, match="Every gradient of the last 2 updates was non-finite"):
        learn("run", 9, poisoned, "learner.max_bad_updates=2", spoil=spoil)
    assert len(learn.published) in (4, 5)
    assert "Skipped a step with a non-finite gradient" in caplog.text


def test_a_run_folder_of_format_1_can_be_used_and_resumed(learn, tmp_path):
    shutil.copytree(ROOT / "tests/formats/run-1", tmp_path / "run")
    assert load_policy(tmp_path / "run").act(np.zeros(4, np.float32)) in (0, 1)
    assert steps_saved(learn("run", 3, done=2)) == [64, 96]


@pytest.mark.parametrize("ending", ["blocks", "raises"])
def test_rank_0_saves_without_its_gpu_when_a_peer_has_died(learn, monkeypatch, tmp_path, ending):
    """NCCL is played by an update that spoils the weights, and then blocks or loses its peer."""
    whole = learn("whole", 2, "updates=2")
    join, update = Ranks.__init__, Model.update
    saved_while_blocked = []

    def join_over_nccl(ranks, *arguments):
        join(ranks, *arguments)
        ranks.queues_collectives = True

    def update_until_death(model, batch, sizes, counters):
        if counters.updates < 2:
            return update(model, batch, sizes, counters)
        model.policy.action_head.bias.data += 1
        if ending == "blocks":
            saved_while_blocked.extend(wait_until(lambda: checkpoints_in(tmp_path / "cut")))
        model._ranks.has_lost_peer = True
        raise HeadraceError("lost touch")

    monkeypatch.setattr(Ranks, "__init__", join_over_nccl)
    monkeypatch.setattr(Model, "update", update_until_death)
    monkeypatch.setattr(checkpoints, "_REFRESH_SECONDS", 0)
    with pytest.raises(HeadraceError, match="lost touch"):
        learn("cut", 3, "checkpoint.every_updates=null")
    assert bool(saved_while_blocked) == (ending == "blocks")
    assert restore_newest(tmp_path / "cut").tensors == restore_newest(whole).tensors
