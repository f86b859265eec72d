"""45 MB of weights go to 256 watchers, first alone and then beside watchers that never read.

    python benchmarks/weights_fanout.py

Each line printed is JSON.
"""

import asyncio
import json
import time
import zlib

import grpc
import numpy as np
import uvloop
from harness import peak_rss_mb, replay_server, rss_mb

from headrace.client import AsyncClient
from headrace.proto import replay_pb2 as pb
from headrace.proto.replay_pb2_grpc import ReplayStub

WATCHERS, SIZE = 256, 45_000_000


def connect(server):
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.http2.bdp_probe", 0)]
    return ReplayStub(grpc.aio.insecure_channel(server.address, options))


async def watch(stub, version):
    """Checks the data as it comes, since this process has no room for 256 copies either."""
    checksum = 0
    request = pb.GetWeightsRequest(newer_than=version - 1, wait_seconds=60)
    async for chunk in stub.GetWeights(request, timeout=300):
        if chunk.HasField("header"):
            header, checksum = chunk.header, 0
        checksum = zlib.crc32(chunk.data, checksum)
    assert (header.version, header.crc32) == (version, checksum)


async def main():
    data, version, stalled = np.random.default_rng(0).bytes(SIZE), 0, []
    with replay_server() as server:
        idle, watchers = rss_mb(server), [connect(server) for _ in range(WATCHERS)]
        async with AsyncClient(server.address) as learner:
            for stalled_count in (0, 16):
                while len(stalled) < stalled_count:  # each stops part-way through another version
                    await learner.publish_weights(data, version := version + 1)
                    stalled.append(connect(server).GetWeights(pb.GetWeightsRequest(), timeout=300))
                    await stalled[-1].read()
                watching = asyncio.gather(*(watch(stub, version + 1) for stub in watchers))
                started = time.monotonic()
                await learner.publish_weights(data, version := version + 1)
                await watching
                result = {
                    "stalled_watchers": stalled_count,
                    "seconds_until_all_have_it": round(time.monotonic() - started, 1),
                    "server_peak_above_idle_mb": round(peak_rss_mb(server) - idle),
                }
                print(json.dumps(result), flush=True)
            for call in stalled:
                call.cancel()


if __name__ == "__main__":
    uvloop.run(main())
