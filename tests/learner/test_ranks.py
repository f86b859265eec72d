"""Several ranks, as real processes: that they stay in step, and that they end together."""

import json
import sys
import time
from types import SimpleNamespace

import pytest
import rank_worker
import safetensors.torch
import torch
from support import HEADRACE, ROOT, free_port, read_json_lines, wait_until

from headrace.core.errors import HeadraceError
from headrace.core.stopping import Stop
from headrace.learner.feeds import StragglerBarrier
from headrace.learner.placement import Placement
from headrace.learner.ranks import Ranks

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def variables(rank, size, folder):
    return Placement(rank, size, rank, size, f"file://{folder}/meet").to_variables() | LOOPBACK


@pytest.fixture(scope="module")
def alone():
    return rank_worker.run(Placement(), "cpu")


@pytest.mark.parametrize(
    ("size", "device"),
    [
        (2, "cpu"),
        pytest.param(4, "cpu", marks=pytest.mark.slow),
        pytest.param(2, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_ranks_end_with_identical_weights_that_match_one_rank(
    alone, launch, tmp_path, size, device
):
    if device == "cuda" and torch.cuda.device_count() < size:
        pytest.skip("needs two GPUs")
    script = (sys.executable, ROOT / "tests/rank_worker.py", device)
    workers = [launch(*script, rank, **variables(rank, size, tmp_path)) for rank in range(size)]
    assert [worker.wait(110) for worker in workers] == [0] * size, workers[0].output
    first, *others = (safetensors.torch.load_file(tmp_path / str(rank)) for rank in range(size))
    for name in rank_worker.scenarios_for(size):
        assert all(torch.equal(first[name], other[name]) for other in others), name
        assert first[f"{name}/skipped"] == (4 if name == "nan-gradient" else 0), name
        assert (first[name] - first[f"{name}/start"]).abs().quantile(0.85) > 0, name
        if device == "cpu" and name not in rank_worker.DEPEND_ON_RANKS:
            torch.testing.assert_close(first[name], alone[name], atol=2e-5, rtol=0, msg=name)
    assert workers[0].output.count(f"{size - 1}, which has no data") == (3 if size == 2 else 1)


def test_slow_actors_that_fill_one_share_after_another_starve_nobody():
    """Rank 1 is played by its votes: its share takes as long again as rank 0's."""
    started = time.monotonic()
    share = SimpleNamespace(trajectories=[0] * 4)

    def vote(mine):
        time.sleep(0.01)
        return [mine, 8 * (time.monotonic() - started > 0.6)]

    barrier = StragglerBarrier(SimpleNamespace(rank=0, size=2, vote=vote), patience_seconds=0.05)
    assert barrier.wait(lambda _: time.sleep(0.3) or share) == (share, [4, 4])


@pytest.mark.slow
def test_a_starved_rank_is_left_out_and_a_signal_to_it_ends_all(serve, headrace, tmp_path):
    fed, empty = serve(), serve()
    headrace("actor", "--replay", fed.address)
    flags = ("learner", "cartpole", "--out", "run", "--set", "learner.straggler_seconds=0.5")
    ranks = [
        headrace(*flags, "--replay", server.address, **variables(rank, 2, tmp_path))
        for rank, server in enumerate((fed, empty))
    ]
    wait_until(lambda: len(read_json_lines(tmp_path / "run/metrics.jsonl")) >= 5, 60)
    assert (ranks[1].stop(), ranks[0].wait(10)) == (0, 0)
    rows = read_json_lines(tmp_path / "run/metrics.jsonl")
    assert {(row["starved_ranks"], row["steps"] / row["updates"]) for row in rows} == {(1, 512)}
    assert "Run ended: SIGTERM" in ranks[0].output
    assert ranks[1].output == ""


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ("kill", "Error: Rank 0 lost touch with another rank"),
        ("terminate", "Run ended: SIGTERM"),
    ],
)
@pytest.mark.slow
def test_under_torchrun_a_node_that_dies_or_is_evicted_fails_the_other(
    serve, launch, tmp_path, how, said
):
    server, port = serve(), free_port()
    launch(*HEADRACE, "actor", "--replay", server.address)
    nodes = [
        launch(
            *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"),
            *("--master-addr=127.0.0.1", f"--master-port={port}", "--no-python", *HEADRACE),
            *("learner", "cartpole", "--replay", server.address, "--out", f"node-{node}"),
            **LOOPBACK,
        )
        for node in range(2)
    ]
    wait_until(lambda: len(read_json_lines(tmp_path / "node-0/metrics.jsonl")) >= 3, 90)
    getattr(nodes[1].children()["learner"][0], how)()
    assert nodes[0].wait(20) == 1
    assert said in nodes[0].output
    summary = json.loads((tmp_path / "node-0/summary.json").read_text())
    assert summary["steps"] == 1024 * summary["updates"]
    assert (tmp_path / "node-0" / summary["checkpoint"]).exists()
    assert not (tmp_path / "node-1").exists()


def test_ranks_that_cannot_meet_fail():
    place = Placement(0, 2, 0, 2, "nowhere://")
    with pytest.raises(HeadraceError, match="Rank 0 could not join the others"):
        Ranks(place, torch.device("cpu"), Stop(), 60)
