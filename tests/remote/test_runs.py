"""Whole runs that learn from outside simulators, and `headrace serve`."""

import json
import re
import shutil
import signal
import subprocess
import sys

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from support import (
    ROOT,
    free_port,
    get,
    is_balanced,
    listed_metrics,
    read_json_lines,
    scrape,
    wait_until,
)

from headrace.api import load_policy
from headrace.client import PolicyClient, RunFinishedError

SIGN = """
env:
  id: remote
  listen: 127.0.0.1:0
  observation_space: {type: box, low: [-1], high: [1]}
  action_space: {type: discrete, n: 2}
actor: {unroll: 8}
algorithm: {batch_steps: 64, minibatch_steps: 64}
"""


def play_sign(client, random, **options):
    """Plays four steps, in which the action must say whether the observation is above 0."""
    seen = random.choice([-1.0, 1.0], 5)
    rewards = [float(client.begin(seen[:1], **options) == (seen[0] > 0))]
    for step in (1, 2, 3):
        rewards.append(float(client.step(seen[step : step + 1], rewards[-1]) == (seen[step] > 0)))
    client.end(seen[4:], rewards[-1], info={"wear": 7})
    return sum(rewards)


def address_of(program):
    program.expect("Listening ")
    return re.search(r"Listening (?:for simulators )?on (\S+)", program.output)[1]


def test_a_run_learns_from_a_simulator_and_its_policy_is_served(headrace, tmp_path):
    (tmp_path / "sign.yaml").write_text(SIGN)
    token = {"HEADRACE_SIMULATOR_TOKEN": "secret"}
    run = headrace("train", "sign.yaml", "--steps=1500", "--out=run", **token)
    random = np.random.default_rng(0)
    with PolicyClient(address_of(run), token="secret") as client, pytest.raises(RunFinishedError):  # noqa: PT012
        while True:
            play_sign(client, random, evaluation=random.random() < 0.1)
    assert run.wait() == 0, run.output
    rows = read_json_lines(tmp_path / "run/metrics.jsonl")
    assert rows[-1]["mean_return"] > 3
    assert rows[-1]["info/wear"] == 7
    assert [row["eval/mean_return"] for row in rows if "eval/mean_return" in row][-1] == 4
    assert "secret" not in (tmp_path / "run/config.yaml").read_text()

    port = free_port()
    server = headrace("serve", "run", "--listen=127.0.0.1:0", f"--metrics=127.0.0.1:{port}")
    with PolicyClient(address := address_of(server)) as client:
        assert [play_sign(client, random) for _ in range(10)] == [4] * 10
        samples, names = scrape(port)
    assert (samples["headrace_simulators",], samples["headrace_simulator_steps_total",]) == (1, 40)
    assert {name for name in names if name.startswith("headrace_")} <= listed_metrics()
    assert get(port, "/readyz")[0] == 200
    with grpc.insecure_channel(address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING
    assert server.stop() == 0


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_guides_simulator_learns_until_the_run_ends(headrace, launch, tmp_path):
    page = (ROOT / "docs/remote.md").read_text().replace("50060", str(free_port()))
    for language, name in (("yaml", "tank.yaml"), ("python", "tank.py")):
        (tmp_path / name).write_text(re.search(rf"```{language}\n(.*?)```", page, re.S)[1])
    simulator = launch(sys.executable, "tank.py")
    assert headrace("train", "tank.yaml", "--steps=12000").wait(280) == 0
    assert simulator.wait() == 0
    *returns, last_line = simulator.output.split()
    assert last_line == "Trained."
    assert np.mean(np.float64(returns[-40:])) > 0.7 * np.mean(np.float64(returns[:40]))


@pytest.mark.slow
def test_serve_follows_a_run_and_acts_as_its_loaded_policy(headrace, tmp_path):
    source = ROOT / "tests/formats/run-1-recurrent"
    run = shutil.copytree(source, tmp_path / "run")
    server = headrace("serve", run, "--listen=127.0.0.1:0", "--follow")
    space = load_policy(run)._conversion.spaces.observation_layout
    seen = np.random.default_rng(0).random((200, *space.shape), np.float32)

    def differ():
        policy = load_policy(run)
        with PolicyClient(address_of(server)) as client:
            served = [client.begin(seen[0]), *(client.step(each, 0) for each in seen[1:])]
        return served != [policy.act(each) for each in seen]

    assert not differ()
    more = headrace("train", "--resume", "--out=run", "--steps=12000", "--set=target_return=null")
    assert more.wait() == 0, more.output
    newest = max((run / "checkpoints").iterdir()).name
    server.expect(newest)
    assert not differ()


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", "dqn"])
def test_an_episode_goes_on_while_the_learner_is_killed_and_replay_restarts(
    headrace, connect, tmp_path, agent
):
    (tmp_path / "sign.yaml").write_text(SIGN + "checkpoint: {every_updates: 1}\n")
    settings = ("sign.yaml", f"--set=algorithm.type={agent}", "--set=replay.min_size=4")
    replay = f"127.0.0.1:{free_port()}"
    server_command = ("replay", *settings, f"--listen={replay}", "--snapshot-dir=snapshots")
    learner_command = ("learner", *settings, f"--replay={replay}", "--out=run", "--resume-or-start")
    server, learner = headrace(*server_command), headrace(*learner_command)
    actor = headrace("actor", f"--replay={replay}", f"--metrics=127.0.0.1:{(port := free_port())}")
    steps = 0

    def play_until(condition):
        def attempt():
            nonlocal steps
            for _ in range(8):
                client.step([1], 1, timeout=5)
                steps += 1
            return condition()

        wait_until(attempt, 60)

    def updates():
        return len(read_json_lines(tmp_path / "run/metrics.jsonl"))

    with PolicyClient(address_of(actor), name="robot") as client:
        client.begin([1])
        play_until(lambda: updates() > 3)
        learner.stop(signal.SIGKILL)
        assert server.stop() == 0
        before, until = updates(), steps + 400
        play_until(lambda: steps > until)
        server, learner = headrace(*server_command), headrace(*learner_command)
        play_until(lambda: updates() > before + 3)
        samples, names = scrape(port)
        assert samples["headrace_simulator_broken_episodes_total",] == 0
        assert names >= listed_metrics("headrace_simulator")
    assert actor.stop() == 0
    table = connect(replay).stats()["default"]
    assert is_balanced(table)
    assert table.producers["robot"].accepted == steps // 8


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js")
def test_two_actors_share_a_port_and_learn_from_javascript(headrace, launch):
    example = ROOT / "examples/node"
    if not (example / "node_modules").exists():
        subprocess.run(["npm", "install", "--no-audit", "--no-fund"], cwd=example, check=True)
    settings = ("--set=env.listen=127.0.0.1:0", "--set=target_return=60", "--actors=2")
    run = headrace("train", example / "cartpole.yaml", *settings)
    nodes = [launch("node", example / "cartpole.js", address_of(run)) for _ in range(2)]
    assert run.wait(100) == 0, run.output
    assert "reached the target return of 60" in run.output
    for node in nodes:
        assert node.wait() == 0, node.output
        assert np.mean(json.loads(node.output)) > 40
