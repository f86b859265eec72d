"""Tokens, TLS, the stated limits, and clients that break the protocol."""

import queue

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from support import ids, is_balanced, numbered, wait_until, write

from headrace.client import RefusedError, Tls
from headrace.core.codec import Codec, signature_of
from headrace.core.errors import ConfigError
from headrace.core.signature import to_wire
from headrace.proto import replay_pb2 as pb
from headrace.proto.replay_pb2_grpc import ReplayStub
from headrace.replay.access import Access

SIGNATURE = signature_of(numbered(0))


@pytest.fixture
def raw_write(cleanup):
    """Sends an opening and then `requests` on a bare stream, and returns its responses."""

    def raw_write(server, *requests, signature=None):
        fields = signature or to_wire(SIGNATURE)
        opening = pb.WriteOpen(table="default", writer_id="w", producer="raw", signature=fields)
        outgoing = queue.SimpleQueue()
        for request in (pb.WriteRequest(open=opening), *requests):
            outgoing.put(request)
        cleanup.callback(outgoing.put, None)
        stub = ReplayStub(cleanup.enter_context(grpc.insecure_channel(server.address)))
        return stub.Write(iter(outgoing.get, None), timeout=20)

    return raw_write


def test_an_actors_token_cannot_read_or_publish_and_a_wrong_one_can_do_nothing(serve, connect):
    server = serve("--token", "learner-secret", "--actor-token", "actor-secret")
    learner, actor = (connect(server, token=f"{role}-secret") for role in ("learner", "actor"))
    for_learners = [
        lambda c: c.publish_weights(b"w", 1),
        lambda c: c.update_priorities("default", [1], [1]),
        lambda c: c.sample("default", 1),
    ]
    for_actors = [
        lambda c: write(c, [0]),
        *(lambda c: c.weights(), lambda c: c.stats(), lambda c: c.draw_ticket()),
    ]
    for stranger in (connect(server), connect(server, token="actor-secre")):
        for call in for_learners + for_actors:
            with pytest.raises(RefusedError, match="token is missing or wrong"):
                call(stranger)
    write(actor, [0])
    for call in for_learners:
        with pytest.raises(RefusedError, match="An actor's token cannot"):
            call(actor)
        call(learner)
    for call in for_actors:
        call(actor)
    assert "secret" not in server.output


def test_listening_beyond_loopback_takes_a_token_or_a_flag():
    with pytest.raises(ConfigError, match="--allow-unauthenticated"):
        Access().check_host("0.0.0.0")
    with pytest.raises(ConfigError, match="--token"):
        Access(actor_token="only")
    Access().check_host("localhost")
    Access(token="secret").check_host("0.0.0.0")
    Access(allow_unauthenticated=True).check_host("0.0.0.0")


def test_tls_checks_the_server_and_its_clients(serve, connect, headrace, tmp_path):
    ours, theirs = trustme.CA(), trustme.CA()
    files = {"ca": ours.cert_pem, "other-ca": theirs.cert_pem}
    for name, authority in (("server", ours), ("client", ours), ("stranger", theirs)):
        files[name] = authority.issue_cert("localhost").private_key_and_cert_chain_pem
    for name, blob in files.items():
        blob.write_to_path(tmp_path / name)
    server = serve("--tls-cert=server", "--tls-key=server", "--tls-client-ca=ca")
    address = server.address.replace("127.0.0.1", "localhost")

    def tls(ca, own=None):
        return Tls(tmp_path / ca, *[tmp_path / own] * 2 if own else ())

    assert write(connect(address, tls=tls("ca", "client")), [0]).accepted == 1
    for where, how in (
        (address, None),
        (address, tls("ca")),
        (address, tls("ca", "stranger")),
        (address, tls("other-ca", "client")),
        (server.address, tls("ca", "client")),  # the certificate is for another name
    ):
        with pytest.raises(TimeoutError, match="cannot reach"):
            connect(where, tls=how).stats(timeout=0.5)
    broken = headrace("replay", "--listen=127.0.0.1:0", "--tls-cert=server", "--tls-key=client")
    assert broken.wait() == 2
    assert "--tls-key" in broken.output


def test_each_limit_and_broken_rule_ends_only_that_stream(serve, connect, raw_write):
    server, small = serve("--max-bytes=1MB", max_items=1), pb.Offer(size=10, steps=1)
    for request, said in (
        (pb.WriteRequest(data=b"no credit"), "more bytes than it had credit"),
        (pb.WriteRequest(offers=[small] * 257), "More than 256 offers"),
        (pb.WriteRequest(offers=[small, pb.Offer(size=2**60, steps=1)]), "can never fit"),
        (pb.WriteRequest(offers=[pb.Offer(size=10)]), "steps must be"),
        (pb.WriteRequest(offers=[pb.Offer(size=1, steps=1, priority=-1)]), "priority"),
        (pb.WriteRequest(offers=[pb.Offer(size=1, steps=1, policy_version=2**63)]), "version"),
        (pb.WriteRequest(data=bytes(300_000)), "larger than max"),
    ):
        with pytest.raises(grpc.RpcError, match=said):
            list(raw_write(server, request))
    for fields, said in (
        ([pb.Field(name=str(n), dtype="bool") for n in range(257)], "256 fields"),
        ([pb.Field(name="x", dtype="object")], "has type object"),
    ):
        with pytest.raises(grpc.RpcError, match=said):
            list(raw_write(server, signature=fields))
    client = connect(server)
    write(client, [5])
    assert ids(client.sample("default", 1)) == [5]
    assert client.stats()["default"].used_bytes == 0
    assert "Traceback" not in server.output


def test_streams_beyond_the_limit_are_refused_until_one_closes(serve, connect):
    client = connect(serve(max_streams=2))
    writers = [client.writer("default") for _ in range(2)]
    for writer in writers:
        writer.put(numbered(0))
    with pytest.raises(RefusedError, match="max_streams"):
        write(client, [1])
    writers[0].close()
    assert write(client, [1]).accepted == 1


def test_a_corrupt_payload_costs_only_itself(serve, connect, raw_write):
    server = serve(max_items=4)
    client, codec = connect(server), Codec(SIGNATURE)
    payload = codec.encode(codec.arrays(numbered(99)))[:-1] + b"!"
    write(client, [0])
    offers = pb.WriteRequest(offers=[pb.Offer(size=len(payload), steps=4)] * 2)
    list(raw_write(server, offers, pb.WriteRequest(data=payload * 2, close=True)))
    with client.writer("default") as writer, client.batches("default", 4) as batches:
        for number in range(1, 8):
            writer.put(numbered(number))
        assert [ids(batches.next()) for _ in range(2)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    table = wait_until(lambda: client.stats()["default"])
    assert table.dropped == table.producers["raw"].dropped == {"corrupt": 2}
    assert (table.delivered, is_balanced(table)) == (8, True)


def test_standard_health_and_reflection_need_no_token(serve):
    with grpc.insecure_channel(serve("--token=secret").address) as channel:
        for service in ("", "headrace.v1.Replay"):
            check = health_pb2.HealthCheckRequest(service=service)
            answer = health_pb2_grpc.HealthStub(channel).Check(check, timeout=10)
            assert answer.status == answer.SERVING
        question = reflection_pb2.ServerReflectionRequest(file_containing_symbol=service)
        reflection = reflection_pb2_grpc.ServerReflectionStub(channel)
        (answer,) = reflection.ServerReflectionInfo(iter([question]), timeout=10)
        assert b"PublishWeights" in answer.file_descriptor_response.file_descriptor_proto[0]
