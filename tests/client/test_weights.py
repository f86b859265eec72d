import asyncio
import zlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from headrace.client import RefusedError
from headrace.proto import replay_pb2 as pb
from headrace.proto.replay_pb2_grpc import ReplayStub
from headrace.replay.weights import Version, WeightStore


def test_watchers_wait_for_weights_and_a_late_one_gets_only_the_newest(serve, connect):
    client, data = connect(serve()), np.random.default_rng(0).bytes(5_000_000)
    with pytest.raises(TimeoutError, match="weights: none were published"):
        client.weights(timeout=0.2)
    with ThreadPoolExecutor(4) as pool:
        waiting = [pool.submit(client.weights) for _ in range(4)]
        client.publish_weights(data, 1, metadata={"note": "é"})
        assert {(w.result().data, w.result().metadata["note"]) for w in waiting} == {(data, "é")}
    for version in (2, 3, 4):
        client.publish_weights(bytes([version]), version)
    assert client.weights(newer_than=1).data == b"\x04"
    assert client.weights_version() == 4


def test_refused_weights_leave_the_newest_in_place(serve, connect):
    server = serve(max_weights_bytes="1MB")
    client = connect(server)
    client.publish_weights(b"good", 5)
    for publisher in (client, connect(server)):
        with pytest.raises(RefusedError, match="version 4 is not above 5"):
            publisher.publish_weights(b"old", 4)
    with pytest.raises(RefusedError, match=r"20 MB.*1 MB.*max_weights_bytes"):
        client.publish_weights(bytes(20_000_000), 6)
    header = pb.WeightsHeader(version=7, size=3, crc32=zlib.crc32(b"new"))
    with grpc.insecure_channel(server.address) as channel:
        for damaged in (b"nEw", b"ne", b"newer"):
            chunks = iter([pb.WeightsChunk(header=header, data=damaged)])
            with pytest.raises(grpc.RpcError, match="checksum"):
                ReplayStub(channel).PublishWeights(chunks, timeout=10)
    assert client.weights().data == b"good"
    client.publish_weights(b"better", 6)
    assert client.weights(newer_than=5).data == b"better"


def test_stalled_downloads_pin_a_bounded_number_of_versions_and_skip_ahead():
    async def scenario():
        store, versions, downloads = WeightStore(10**6), [], []
        for number in range(1, 11):
            versions.append(Version(pb.WeightsHeader(version=number), [bytes([number])] * 3))
            store.install(versions[-1])
            downloads.append(store.download())
            assert next(downloads[-1]).header.version == number
        assert sum(bool(version.chunks) for version in versions) == 3
        rest = list(downloads[0])
        assert rest[0].header.version == 10
        assert [chunk.data for chunk in rest] == [b"\x0a"] * 3

    asyncio.run(scenario())


def test_a_download_that_is_moving_outlasts_stalled_ones():
    store = WeightStore(10**6)
    store.install(Version(pb.WeightsHeader(version=1), [b"1"] * 10_000))
    moving, stalled, received = store.download(), [], []
    for number in range(2, 12):
        received += [next(moving).data for _ in range(999)]
        store.install(Version(pb.WeightsHeader(version=number), [b"x"] * 10_000))
        stalled.append(store.download())
        next(stalled[-1])
    assert received + [chunk.data for chunk in moving] == [b"1"] * 10_000
