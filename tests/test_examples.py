import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from support import ROOT, read_json_lines, write

from headrace.api import load_policy
from headrace.client.torch import ReplayDataset
from headrace.runs.checkpoints import find_checkpoint


def test_your_own_actor_and_learner_learn_together(serve, launch):
    server = serve("--on-full", "drop-oldest", max_items=32)
    actor, learner = (
        launch(sys.executable, ROOT / f"examples/own_{role}.py", server.address)
        for role in ("actor", "learner")
    )
    assert (learner.wait(100), actor.wait(), actor.output) == (0, 0, "")
    returns = [int(found) for found in re.findall(r"mean return (\d+)", learner.output)]
    assert returns[0] < 50
    assert returns[-1] >= 100


@pytest.mark.slow
def test_your_own_network_and_algorithm_learn(headrace):
    own = ("--set=network=own_parts:Residual", "--set=algorithm=own_parts:CappedRatio")
    run = headrace("train", "cartpole", *own, "--set=target_return=40", "--steps=3e5")
    assert run.wait(100) == 0, run.output
    assert "reached the target return of 40" in run.output


@pytest.mark.slow
def test_the_manuals_agent_learns(headrace, tmp_path):
    page = (ROOT / "docs/extending.md").read_text()
    found = re.search(
        r"as `one_step.py`:\n\n```python\n(.*?)```\n\n```sh\nheadrace (.*?)\n", page, re.S
    )
    (tmp_path / "one_step.py").write_text(found[1])
    run = headrace(*found[2].split(), "--set=target_return=40", "--steps=2e5")
    assert run.wait(100) == 0, run.output
    assert "reached the target return of 40" in run.output


@pytest.mark.slow
def test_your_own_agent_trains_on_two_ranks_resumes_and_acts(headrace, tmp_path):
    own = ("--env=Pendulum-v1", "--set=algorithm=td3:Td3", "--set=network.hidden=16", "--out=run")
    first = headrace("train", *own, "--set=updates=4", "--learners=2")
    assert first.wait(100) == 0, first.output
    second = headrace("train", "--resume", "--out=run", "--set=updates=8", "--learners=1")
    assert second.wait() == 0, second.output
    values = [row["action_value"] for row in read_json_lines(tmp_path / "run/metrics.jsonl")]
    assert len(values) == 8
    assert values[-1] < values[4] < values[2] < values[0]  # every reward is negative
    stored = safetensors.torch.load(find_checkpoint(tmp_path / "run", "last").tensors["optimizer"])
    steps = {(name.split("/")[0], int(n)) for name, n in stored.items() if name.endswith("/step")}
    assert steps == {("critic", 128), ("actor", 64)}
    assert -2 <= load_policy(tmp_path / "run").act(np.zeros(3, np.float32))[0] <= 2


@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js")
def test_a_node_client_and_the_sdk_read_each_others_trajectories(serve, connect, launch):
    server, example = serve(), ROOT / "examples/node"
    if not (example / "node_modules").exists():
        subprocess.run(["npm", "install", "--no-audit", "--no-fund"], cwd=example, check=True)
    client = connect(server)
    with client.writer("default") as writer:
        writer.put({"reward": np.array([0.5, -1.5, 8], np.float32)})
    node = launch("node", example / "client.js", server.address)
    assert (node.wait(), node.output) == (0, "[0.5,-1.5,8]\n")
    assert client.sample("default", 3).data["reward"].tolist() == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_the_torch_dataset_feeds_a_data_loader(serve, connect, workers):
    server = serve()
    write(connect(server), range(40))
    loader = torch.utils.data.DataLoader(
        ReplayDataset(server.address, "default", 4),
        batch_size=None,
        num_workers=workers,
        multiprocessing_context="spawn" if workers else None,
    )
    batches = [batch for batch, _ in zip(loader, range(2), strict=False)]
    assert torch.cat([batch["data"]["id"][:, 0] for batch in batches]).tolist() == [*range(8)]
    assert batches[0]["steps"].tolist() == [4] * 4
