"""The server's checks and limits, and what a client does when things go wrong."""

import asyncio
import concurrent.futures
import math
import queue
import time

import grpc
import pytest
import trustme
from support import Proxy, free_port, wait_until

from headrace.client import (
    AsyncPolicyClient,
    DeadlineError,
    PolicyClient,
    RefusedError,
    RunFinishedError,
    Tls,
)
from headrace.client.deadline import run
from headrace.core.errors import ConfigError
from headrace.launch.port import claim_port
from headrace.proto import policy_pb2 as pb
from headrace.proto.policy_pb2_grpc import PolicyStub
from headrace.proto.replay_pb2 import GetWeightsRequest
from headrace.proto.replay_pb2_grpc import ReplayStub
from headrace.replay.access import SimulatorAccess

Code = grpc.StatusCode
SEEN = {"numbers": [0, 0]}
BEGIN = {"begin": {"observation": SEEN}}


@pytest.fixture
def stream(cleanup):
    """Opens a stream with the generated stubs alone, and sends it requests."""

    def stream(actor, *requests):
        channel = cleanup.enter_context(grpc.insecure_channel(actor.address))
        outbox = queue.SimpleQueue()
        cleanup.callback(outbox.put, None)
        for request in requests:
            outbox.put(pb.PlayRequest(**request))
        return PolicyStub(channel).Play(iter(outbox.get, None), timeout=20)

    return stream


def ending_of(call):
    with pytest.raises(grpc.RpcError):
        list(call)
    return call.code(), call.details()


def test_a_bad_request_ends_only_its_own_stream_and_is_never_recorded(acting, stream):
    actor = acting()
    good = actor.client()
    good.begin([1, 1])
    for step, complaint in [
        ({"observation": {"numbers": [0, math.nan]}}, "holds nan at index 1"),
        ({"observation": {"numbers": [1e30, 0]}}, "from -100 to 100"),
        ({"observation": {"numbers": [0]}}, "has 1 numbers, but its space has 2"),
        ({"observation": {"data": b"abc"}}, "has 3 bytes, but its space needs 8"),
        ({"observation": SEEN, "reward": math.inf}, "The reward must be a finite number"),
        ({"observation": SEEN, "taken": {"numbers": [1.5]}}, "whole numbers from 0 to 2"),
        ({"observation": SEEN, "mask": [True] * 3}, "add `masked: true`"),
    ]:
        code, details = ending_of(stream(actor, BEGIN, {"step": step}))
        assert code == Code.INVALID_ARGUMENT
        assert complaint in details
        good.step([1, 1], 1)
    assert "Send `begin` before `end`" in ending_of(stream(actor, {"end": {}}))[1]
    assert "must hold one of" in ending_of(stream(actor, {}))[1]
    named = {"begin": {"observation": SEEN, "simulator": "a\nb"}}
    assert "printable" in ending_of(stream(actor, named))[1]
    large = {"begin": {"observation": {"numbers": [0] * 20_000}}}
    assert ending_of(stream(actor, large))[0] == Code.RESOURCE_EXHAUSTED
    good.step([1, 1], 1)
    trajectories, _ = actor.finish()
    assert [each["observation"].tolist() for each in trajectories] == [[[1, 1]] * 5] * 2


def test_a_code_that_a_grid_lacks_is_refused_while_the_others_in_its_batch_are_answered(acting):
    board = "{type: box, low: 0, high: 2, shape: [4, 4], dtype: int8}"
    actor = acting(observation_space=board)

    async def play(code):
        async with AsyncPolicyClient(actor.address) as client:
            return await client.begin([[code] * 4] * 4)

    async def together():
        return await asyncio.gather(*map(play, [0, 1, 3, 2] * 4), return_exceptions=True)

    results = run(together())  # gRPC needs a single loop in a process
    assert [type(each) for each in results] == [int, int, RefusedError, int] * 4
    assert "holds 3, but its space has 0 to 2" in str(results[2])


def test_the_client_refuses_what_does_not_fit_and_goes_on_with_its_episode(acting):
    actor = acting()
    client = actor.client()
    with pytest.raises(RefusedError, match="Call `begin` before `step`"):
        client.step([0, 0], 0)
    client.begin([0, 0])
    for arguments, complaint in [
        ({"observation": [0, 0, 0]}, r"has shape \(3,\), but its space has \(2,\)"),
        ({"observation": [0, math.inf]}, "holds inf at index 1"),
        ({"observation": [0, 301]}, "holds 301 at index 1, .* from -100 to 100"),
        ({"observation": {"x": 1}}, "must hold numbers"),
        ({"observation": [[0], 0]}, "is not an array of numbers"),
        ({"reward": math.nan}, "reward must be a finite number"),
        ({"reward": None}, "reward must be a finite number"),
        ({"taken": 3}, "The action in `taken` holds 3"),
    ]:
        with pytest.raises(RefusedError, match=complaint):
            client.step(**{"observation": [0, 0], "reward": 0} | arguments)
    with pytest.raises(RefusedError, match="must hold numbers"):
        client.end(None, 5, truncated=True)
    client.end([0, 299], 5)  # a sensor may overshoot
    assert [each.total for each in actor.finish()[1]] == [5]


def test_a_stalled_simulator_loses_its_place_but_one_between_episodes_keeps_it(acting, stream):
    actor = acting("env.max_simulators=2", "env.timeout_seconds=0.5")
    resting = actor.client()
    resting.begin([0, 0])
    resting.end(None, 0)
    assert ending_of(stream(actor, BEGIN)) == (
        Code.ABORTED,
        "The simulator was silent for 0.5 s. Raise env.timeout_seconds.",
    )
    successor = actor.client()
    successor.begin([0, 0])
    successor.end(None, 0)
    with pytest.raises(RefusedError, match=r"has its 2 simulators. Raise env.max_simulators"):
        actor.client().begin([0, 0])


def test_a_flood_is_held_to_the_rate_and_others_are_still_answered(acting, stream):
    actor = acting("env.max_steps_per_second=50")
    started = time.monotonic()
    flood = stream(actor, BEGIN, *[{"step": {"observation": SEEN}}] * 5000)
    next(flood)
    client = actor.client()
    for _ in range(20):
        client.begin([0, 0])
    wait_until(lambda: actor.server.simulators.steps > 55)
    assert actor.server.simulators.steps <= 50 * (1 + time.monotonic() - started) + 1


def test_the_client_waits_for_the_server_and_goes_on_after_a_restart(acting, cleanup, caplog):
    address = f"127.0.0.1:{free_port()}"
    client = cleanup.enter_context(PolicyClient(address, timeout=20))
    with pytest.raises(DeadlineError, match=f"Waited 0.2 s .* cannot reach {address}"):
        client.begin([0, 0], timeout=0.2)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.begin, [0, 0])
        first = acting(listen=address)
        assert waiting.result() in range(3)
    first.finish()
    second = acting(listen=address)
    for step in range(1, 5):
        client.step([0, step], step)
    client.end([0, 5], 5)
    assert "truncates this episode: The server is stopping" in caplog.text
    (fields,), episodes = second.finish(is_finished=True)
    assert fields["reward"].tolist() == [2, 3, 4, 5]
    assert episodes == []  # a part of an episode has no return
    for _ in range(2):
        with pytest.raises(RunFinishedError, match="The run has finished"):
            client.begin([0, 0])


def test_a_late_answer_is_never_taken_for_the_next_one(acting, cleanup):
    actor = acting(action_space="{type: discrete, n: 3, masked: true}")
    proxy = Proxy(actor.address)
    cleanup.callback(proxy.close)
    client = cleanup.enter_context(PolicyClient(proxy.address, timeout=20))
    client.begin([0, 0])
    proxy.lose_responses = True
    with pytest.raises(DeadlineError, match="has not answered"):
        client.step([0, 1], 1, mask=[1, 0, 0], timeout=0.2)
    proxy.cut()
    assert client.step([0, 2], 1, mask=[0, 0, 1]) == 2


def test_the_token_and_tls_are_required_and_the_port_offers_no_data(acting, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    actor = acting(access=SimulatorAccess("secret", None, pem, pem))
    assert actor.client(token="secret", tls=Tls(ca)).begin([0, 0]) in range(3)
    for token in (None, "wrong"):
        with pytest.raises(RefusedError, match="HEADRACE_SIMULATOR_TOKEN"):
            actor.client(token=token, tls=Tls(ca)).begin([0, 0])
    with pytest.raises(DeadlineError, match="cannot reach"):
        actor.client(token="secret").begin([0, 0], timeout=0.3)
    credentials = grpc.ssl_channel_credentials(ca.read_bytes())
    with grpc.secure_channel(actor.address, credentials) as channel:
        assert ending_of(PolicyStub(channel).Play(iter([]), timeout=9))[0] == Code.UNAUTHENTICATED
        token = [("authorization", "Bearer secret")]
        weights = ReplayStub(channel).GetWeights(GetWeightsRequest(), metadata=token, timeout=9)
        assert ending_of(weights)[0] == Code.UNIMPLEMENTED


def test_beyond_loopback_a_token_is_needed():
    with pytest.raises(ConfigError, match="HEADRACE_SIMULATOR_TOKEN"):
        SimulatorAccess().check("0.0.0.0")
    SimulatorAccess("secret").check("0.0.0.0")


def test_a_port_that_a_runs_actors_will_share_is_taken_for_another_run():
    access = SimulatorAccess()
    with (
        claim_port("127.0.0.1:0", access, is_shared=True) as address,
        pytest.raises(ConfigError, match=r"the port is taken.*Change env\.listen"),
        claim_port(address, access, is_shared=True),
    ):
        pass
