"""Trajectories that pass through shared memory, between clients and a server on one host."""

import itertools
import signal
import sys

import grpc
import numpy as np
import pytest
from support import ids, wait_until

from headrace.client import inbox
from headrace.core.codec import Codec, signature_of
from headrace.proto import replay_pb2 as pb
from headrace.proto.replay_pb2_grpc import ReplayStub

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs memfd")
RAW = 200_000


def frames(number, steps=4, ratio=20):
    obs = np.full((steps, RAW // 4), number, np.uint8)
    noise = obs[:, : obs.shape[1] // ratio]
    noise[:] = np.random.default_rng(number).integers(0, 256, noise.shape)
    return {"id": np.full(steps, number), "obs": obs}


def whole(batch):
    for number, obs, length in zip(ids(batch), batch.data["obs"], batch.steps, strict=True):
        assert np.array_equal(obs[:length], frames(number, length)["obs"])
    return ids(batch)


def put(writer, numbers):
    for number in numbers:
        writer.put(frames(number))
    writer.flush()


def held(client):
    return client.stats()["default"].used_bytes


def start_sharing(client, writer, batches, size=1):
    """Passes batches until one has gone uncompressed, and leaves the table empty."""

    def went_raw():
        put(writer, [0] * size)
        is_raw = held(client) > size * RAW
        batches.next()
        batches.acknowledge()
        wait_until(lambda: not held(client))
        return is_raw

    wait_until(went_raw, 10)


def test_large_and_small_trajectories_keep_their_order_and_skip_the_connection(
    serve, connect, proxy
):
    line = proxy(serve(max_items=16))
    client = connect(line)
    with client.writer("default") as writer, client.batches("default", 4) as batches:
        start_sharing(client, writer, batches, size=4)
        before, lengths = line.request_bytes, itertools.cycle([4, 1, 9, 5, 2])
        for first in range(0, 60, 12):
            for number in range(first, first + 12):
                writer.put(frames(number, next(lengths)))
            got = [number for _ in range(3) for number in whole(batches.next())]
            assert got == list(range(first, first + 12))
    assert line.request_bytes - before < RAW


def test_a_readers_bound_in_steps_lets_a_table_share(serve, connect):
    client = connect(serve())
    with client.writer("default") as writer, client.batches("default", 1, max_steps=64) as batches:
        start_sharing(client, writer, batches)
        writer.put(frames(1), steps=np.int8(4))  # too narrow a type to count bytes in
        writer.flush()
        assert held(client) > RAW
        assert whole(batches.next()) == [1]


def test_frames_that_come_to_shrink_a_lot_are_compressed_again(serve, connect, monkeypatch):
    monkeypatch.setattr("headrace.client.writer._RAW_BETWEEN_PROBES", 3)
    client, sizes = connect(serve(max_items=16)), []
    with client.writer("default") as writer, client.batches("default", 1, prefetch=0) as batches:
        start_sharing(client, writer, batches)
        for ratio in [100] * 7 + [20] * 2:
            writer.put(frames(1, ratio=ratio))
            writer.flush()
            sizes.append(held(client) - sum(sizes))
    assert [size > RAW for size in sizes[3:]] == [False] * 5 + [True]


def test_a_reader_that_cannot_share_gets_what_is_there_and_then_it_is_compressed(serve, connect):
    server = serve(max_items=8)
    client = connect(server)
    with (
        client.writer("default") as writer,
        client.batches("default", 1, prefetch=0) as batches,
        grpc.insecure_channel(server.address) as channel,
    ):
        start_sharing(client, writer, batches)
        put(writer, [7])
        opening = pb.ReadOpen(table="default", reader_id="far", batch_size=1)
        requests = [pb.ReadRequest(open=opening, demand=1)]
        response = next(ReplayStub(channel).Read(iter(requests), timeout=10))
        codec = Codec(signature_of(frames(7)))
        assert response.data == bytes(codec.encode_raw(codec.arrays(frames(7)), None))
        put(writer, [8])  # the answer tells the writer about that reader
        before = held(client)
        put(writer, [9])
        assert held(client) - before < RAW / 10


def test_a_snapshot_keeps_what_was_in_slots_and_the_next_server_shares_too(
    serve, connect, tmp_path
):
    settings = {"max_items": 3, "snapshot_dir": str(tmp_path / "snapshots")}
    server = serve(**settings)
    client = connect(server)
    with client.writer("default") as writer, client.batches("default", 1, prefetch=0) as batches:
        start_sharing(client, writer, batches)
        put(writer, [1, 2, 3])
        writer.put(frames(4))
        assert server.stop(signal.SIGTERM) == 0
        serve(listen=server.address, **settings)
        assert [whole(batches.next()) for _ in range(4)] == [[1], [2], [3], [4]]
        batches.acknowledge()
        start_sharing(client, writer, batches)


def test_a_reader_that_timed_out_never_takes_what_replaced_its_trajectory(
    serve, connect, proxy, monkeypatch, caplog
):
    server = serve(max_items=2, reconnect_seconds=0)
    client, line = connect(server), proxy(server)
    decode, has_frozen = inbox._decode_each, []

    def freeze_first(codec, arrivals):
        """Meanwhile another reader takes 1, and 3 is written to its slot."""
        if not has_frozen:
            has_frozen.append(True)
            line.cut(lose_requests=True)
            with client.batches("default", 1, prefetch=0) as other:
                assert whole(other.next()) == [1]
                other.acknowledge()
                wait_until(lambda: client.stats()["default"].used_items == 1)
                put(writer, [3])
                assert held(client) > 2 * RAW
            line.cut()
        return decode(codec, arrivals)

    with client.writer("default") as writer, connect(line).batches("default", 2) as batches:
        start_sharing(client, writer, batches, size=2)
        monkeypatch.setattr(inbox, "_decode_each", freeze_first)
        put(writer, [1, 2])
        assert whole(batches.next()) == [2, 2]  # a reader that died sees its batch twice
        batches.acknowledge()
        put(writer, [4])
        assert whole(batches.next()) == [3, 4]
    assert not client.stats()["default"].dropped
    assert "corrupt" not in caplog.text


def test_a_writer_that_cannot_write_there_goes_on_through_its_stream(serve, connect, monkeypatch):
    client = connect(serve(max_items=8))
    with client.writer("default") as writer, client.batches("default", 1) as batches:
        start_sharing(client, writer, batches)
        monkeypatch.setattr("os.pwrite", lambda *_: 0)
        put(writer, [1, 2])
        before = held(client)
        put(writer, [3])
        assert held(client) - before < RAW / 10
        assert [whole(batches.next()) for _ in range(3)] == [[1], [2], [3]]
