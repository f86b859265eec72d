"""The inference role with real actors, and this process in the learner's place."""

import itertools
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
import trustme
from rollouts import CPU, as_batch, make_job, make_model, predict_all, scramble
from support import free_port, get, listed_metrics, read_json_lines, scrape, wait_until

from headrace.agents.factory import make_policy
from headrace.agents.spec import OFFERED_OPPONENT
from headrace.client import DeadlineError, RefusedError, Tls
from headrace.client.inference import InferenceClient, Target
from headrace.core.errors import ConfigError
from headrace.learner.model import Snapshot
from headrace.nets.tensors import pack_state

CENTRAL = "actor={envs: 2, unroll: 4, inference: central}"


@pytest.fixture
def infer(headrace):
    def infer(server, *flags, listen="127.0.0.1:0"):
        role = headrace("inference", "--replay", server.address, "--listen", listen, *flags)
        role.expect("Listening on")
        role.address = re.search(r"Listening on (\S+)", role.output)[1]
        return role

    return infer


def publish(client, job, model, version, finished=False):
    data = Snapshot(model.policy.state_dict()).to_bytes()
    client.publish_weights(data, version, metadata=job.spec.to_metadata(finished))


def has_torch(program):
    return any("libtorch" in region.path for region in program.process.memory_maps())


def test_actors_without_torch_keep_their_memory_through_a_kill(serve, connect, headrace, infer):
    server = serve(max_items=4)
    client = connect(server, timeout=60)
    job = make_job("toy_envs:Counting-v0", CENTRAL, "network.memory=gru", "env.frame_stack=2")
    scramble((model := make_model(job)).policy, seed=0, deviation=0.1)
    publish(client, job, model, 1)
    role = infer(server)
    flags = ("--replay", server.address, "--inference", role.address, "--allow-import=toy_envs")
    actors = [headrace("actor", *flags) for _ in range(2)]
    streams = {}

    def read_until(version):
        """Until both actors have sent what that version chose."""
        done = set()
        while len(done) < 2:
            batch = client.sample("default", 1)
            trajectory = {name: values[0] for name, values in batch.data.items()}
            streams.setdefault(name := trajectory["actor"].tobytes().split(b"\n")[0], []).append(
                trajectory
            )
            done |= {name} if trajectory["policy_version"].min() == version else set()

    read_until(1)
    assert has_torch(role)
    assert not any(map(has_torch, actors))
    role.stop(signal.SIGKILL)
    publish(client, job, model, 2)
    role = infer(server, f"--metrics=127.0.0.1:{(port := free_port())}", listen=role.address)
    read_until(2)
    publish(client, job, model, 3)
    read_until(3)
    samples, names = scrape(port)
    assert {name for name in names if name.startswith("headrace_")} == listed_metrics(
        "headrace_inference_"
    )
    assert samples["headrace_inference_weights_version",] == 3
    assert samples["headrace_inference_rows_total",] >= 32
    assert get(port, "/readyz")[0] == 200

    for stream in streams.values():
        first_env = stream[::2]
        batch = as_batch(job.spec, first_env)
        torch.testing.assert_close(predict_all(model, batch).log_probs, batch.log_probs)
        for before, after in itertools.pairwise(first_env):
            assert (before["observation"][-1] == after["observation"][1]).all()
            is_new = before["terminated"][-1] or before["truncated"][-1]
            assert after["memory"].any() != is_new

    actors[0].stop(signal.SIGKILL)
    role.process.suspend()  # the other must leave all the same
    publish(client, job, model, 4, finished=True)
    assert actors[1].wait(10) == 0
    role.process.resume()
    assert role.wait(10) == 0
    assert role.output.splitlines()[-1] == "Inference ended: the run has finished."


def test_a_small_queue_serves_all_and_refuses_strangers(serve, connect, infer, tmp_path, cleanup):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own")
    security = ("--token=secret", "--tls-cert=own", "--tls-key=own")
    server = serve(*security)
    client = connect(server, token="secret", tls=Tls(tmp_path / "ca"))
    job = make_job("CartPole-v1", CENTRAL)
    publish(client, job, model := make_model(job), 1)
    role = infer(server, *security, "--tls-ca=ca", "--max-bytes=200")  # two requests

    def caller(like):
        cleanup.callback((inference := InferenceClient(role.address, like)).close)
        return inference

    def version_for(inference, run=1, size=4):
        try:
            return inference.act(
                Target(run), {"observation": np.ones((2, size), "f4")}, None, False
            ).version
        except DeadlineError:
            return None

    callers = [caller(client) for _ in range(8)]
    wait_until(lambda: version_for(callers[0]), 60)
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(version_for, callers * 20)) == [1] * 160
    with pytest.raises(RefusedError, match="should be rows of float32"):
        version_for(callers[0], size=5)
    with pytest.raises(RefusedError, match="The token is not"):
        version_for(caller(connect(server, token="guess", tls=Tls(tmp_path / "ca"))))
    assert version_for(callers[0], run=5) is None
    resumed = job.spec.model_copy(update={"first_version": 5})
    data = Snapshot(model.policy.state_dict()).to_bytes()
    client.publish_weights(data, 5, metadata=resumed.to_metadata(False))
    assert wait_until(lambda: version_for(callers[0], run=5), 60) == 5
    assert version_for(callers[0], run=1) is None
    assert role.stop() == 0


def test_an_actor_that_does_not_suit_the_run_says_which_flag(serve, connect, headrace):
    server = serve()
    job = make_job("CartPole-v1")
    publish(connect(server), job, make_model(job), 1)
    actor = headrace("actor", "--replay", server.address, "--inference", server.address)
    assert actor.wait() == 2
    assert "Leave out --inference" in actor.output


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ((CENTRAL, "learner.fixed_lag=1"), "timing decides"),
        (("actor={overlap: true, envs: 1}",), "needs two halves"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, complaint):
    with pytest.raises(ConfigError, match=complaint):
        make_job("CartPole-v1", *settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "said"), [(signal.SIGKILL, "was killed by SIGKILL"), (signal.SIGSTOP, "gave no sign")]
)
def test_dqn_learns_on_when_the_launcher_replaces_the_role(headrace, tmp_path, how, said):
    """The task has no return of 0.9 to give before the role is lost, so it is learnt after it."""
    settings = ("algorithm=dqn", "actor={inference: central, overlap: true}", "target_return=0.9")
    flags = ("--env=toy_envs:Cue-v0", "--out=run", *(f"--set={s}" for s in settings))
    run = headrace("train", *flags)
    run.expect("Training ")
    role = wait_until(lambda: run.children().get("inference"), 60)[0]
    wait_until(lambda: role.net_connections() and (tmp_path / "run/metrics.jsonl").exists(), 60)
    role.send_signal(how)
    before = read_json_lines(tmp_path / "run/metrics.jsonl")
    run.expect(f"One inference server {said}")
    run.children()
    assert run.wait(90) == 0, run.output
    assert "reached the target return" in run.output
    assert all(row["mean_return"] < 0.9 for row in before)
    assert "Traceback" not in run.output
    assert not run.leftovers()


def test_the_role_plays_each_policy_and_member_that_it_is_asked_for(serve, connect, infer, cleanup):
    server = serve()
    client = connect(server)
    game = ("self_play.pool_size=2", "policies={first: ['0'], second: ['1']}")
    spec = make_job("pettingzoo:toy_games:Nim", CENTRAL, *game).spec

    def always(first, second):
        weights = {}
        for name, move in (("first", first), ("second", second)):
            policy = make_policy(spec.policies[name], CPU)
            policy.action_head.bias.data[move] = 100
            weights |= {f"{name}/{key}": value for key, value in policy.state_dict().items()}
        return weights

    def offer(version, member, *moves):
        tensors = always(2, 1) | {OFFERED_OPPONENT: {"number": member, "weights": always(*moves)}}
        data = safetensors.torch.save(pack_state(tensors))
        client.publish_weights(data, version, metadata=spec.to_metadata(False))
        wait_until(lambda: ask("first") == (2, version, member), 60)

    def ask(policy, member=None):
        try:
            seen = {"observation": np.full((2, 1), 9)}
            reply = inference.act(Target(1, policy, member), seen, None, False)
        except DeadlineError:
            return None
        return reply.outputs["action"][0], reply.version, reply.offered

    cleanup.callback((inference := InferenceClient(infer(server).address, client)).close)
    offer(1, 0, 0, 0)
    offer(2, 16, 1, 2)
    assert ask("second") == (1, 2, 16)
    assert [ask("second", member) for member in (0, 16)] == [(0, 0, 16), (2, 16, 16)]
    offer(3, 32, 1, 1)
    assert ask("first", 0) == (1, 32, 32)  # it has made room, so the offered one stands in
    with pytest.raises(RefusedError, match="no policy 'third'"):
        ask("third")
