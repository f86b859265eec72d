"""256 connections offer 50 times the budget to a server whose reader has stalled.

    python benchmarks/flood.py [SCENARIO...]

Each line printed is JSON. The exit status is 1 if the server's peak RSS went above
idle + 1.1 x budget + 32 MB + 0.25 MB a connection, or its threads or descriptors grew.
"""

import argparse
import asyncio
import contextlib
import json
import logging
import multiprocessing
import sys
import time

import grpc
import numpy as np
import psutil
import uvloop
from harness import peak_rss_mb, replay_server, rss_mb

from headrace.client import AsyncClient
from headrace.proto import replay_pb2 as pb
from headrace.proto.replay_pb2_grpc import ReplayStub

CONNECTIONS, OVERLOAD, CYCLES = 256, 50, 10_000
SMALL, LARGE = 10_000, 1_000_000
POLICIES = ["block", "drop-oldest", "drop-newest", "drop-lowest-priority", "fair-share"]
RUDE = {"ignores-credit": 250_000, "oversized-messages": 4_000_000}


def trajectory(size):
    return {"noise": np.random.default_rng(0).integers(0, 256, (size // 100, 100), np.uint8)}


async def offer(writer, item, count, patience):
    """A producer that cannot wait: what the writer has no room for in time is given up."""
    for number in range(count):
        try:
            await writer.put(item, priority=number % 7, timeout=patience)
        except TimeoutError:
            patience = 0


async def polite_flood(server, budget, policy):
    async with contextlib.AsyncExitStack() as stack:
        clients = [AsyncClient(server.address) for _ in range(CONNECTIONS + 1)]
        stack.push_async_callback(lambda: asyncio.gather(*(c.close() for c in clients)))
        reader = clients[0]
        writers = [
            client.writer("default", producer=f"writer-{n}", buffer_bytes=500_000)
            for n, client in enumerate(clients[1:])
        ]
        await writers[0].put(trajectory(SMALL))
        await reader.batches("default", 1, prefetch=4).next()  # and never again
        for size in (SMALL, LARGE):
            count = -(-budget * OVERLOAD // (2 * CONNECTIONS * size))
            item, patience = trajectory(size), 5 if policy == "block" else 120
            await asyncio.gather(*(offer(writer, item, count, patience) for writer in writers))
            if policy != "block":
                await asyncio.gather(*(writer.flush() for writer in writers))
            if size == SMALL and policy in ("block", "drop-newest"):
                await drain(reader)  # or no large item would ever get in
        return await describe(server, reader)


async def drain(client):
    async with client.batches("default", 1, prefetch=64) as batches:
        with contextlib.suppress(TimeoutError):
            while True:
                await batches.next(timeout=1)


async def rude_flood(server, budget, message_bytes):
    """Fills the table, then sends on every connection without waiting for credit."""
    async with AsyncClient(server.address) as client:
        await offer(client.writer("default"), trajectory(LARGE), budget // LARGE + 8, 1)
        signature = [pb.Field(name="noise", dtype="uint8", shape=[100])]
        offers = [pb.Offer(size=message_bytes, steps=1)]
        message = pb.WriteRequest(offers=offers, data=bytes(message_bytes))

        async def blast(name):
            opening = pb.WriteOpen(
                table="default", writer_id=name, producer=name, signature=signature
            )
            options = [("grpc.use_local_subchannel_pool", 1)]
            async with grpc.aio.insecure_channel(server.address, options) as channel:
                await channel.channel_ready()
                left = budget * OVERLOAD // CONNECTIONS
                while left > 0:
                    call = ReplayStub(channel).Write(timeout=60)
                    with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
                        await call.write(pb.WriteRequest(open=opening))
                        while left > 0:
                            left -= message_bytes
                            await call.write(message)
                    call.cancel()

        await asyncio.gather(*(blast(str(n)) for n in range(CONNECTIONS)))
        return await describe(server, client)


async def churn(server):
    """Connections that come and go, and reads that time out, some ended rudely."""

    async def cycles(count):
        for number in range(count):
            async with AsyncClient(server.address) as client:
                writer = client.writer("default")
                await writer.put(trajectory(100))
                await (writer.close() if number % 2 else writer.flush())
                with contextlib.suppress(TimeoutError):
                    await client.sample("default", 30_000, timeout=0.001)
                with contextlib.suppress(TimeoutError):
                    await client.weights(timeout=0.001)

    marks = []
    for _ in range(10):
        await asyncio.gather(*(cycles(CYCLES // 100) for _ in range(10)))
        await asyncio.sleep(0.5)
        marks.append((round(rss_mb(server)), server.num_threads(), server.num_fds()))
    sizes, threads, descriptors = zip(*marks, strict=True)
    async with AsyncClient(server.address) as client:
        by_tenth = {"rss_mb": sizes, "threads": threads, "descriptors": descriptors}
        return await describe(server, client) | {"by_tenth": by_tenth}


async def describe(server, client):
    table = (await client.stats())["default"]
    held = table.delivered + table.queued + table.out_with_readers + sum(table.dropped.values())
    return {
        "accepted": table.accepted,
        "dropped": table.dropped,
        "refused": table.refused,
        "ledger_balances": table.accepted == held,
        "used_mb": round(table.used_bytes / 1e6),
        "threads_under_load": server.num_threads(),
    }


def load(name, budget, pid, address):
    """Runs in a process of its own, whose end closes every connection."""
    logging.disable(logging.WARNING)  # blocked writers are given up on purpose
    server = psutil.Process(pid)
    server.address = address
    if name in POLICIES:
        work = polite_flood(server, budget, name)
    else:
        work = churn(server) if name == "churn" else rude_flood(server, budget, RUDE[name])
    return uvloop.run(asyncio.wait_for(work, 900))


def run(name, budget):
    policy = name if name in POLICIES else "block"
    with replay_server(f"--max-bytes={budget}", f"--on-full={policy}") as server:
        time.sleep(1)
        idle, threads, descriptors = rss_mb(server), server.num_threads(), server.num_fds()
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            result = pool.apply(load, (name, budget, server.pid, server.address))
        time.sleep(2)
        connections = 10 if name == "churn" else CONNECTIONS
        allowed = idle + 1.1 * budget / 1e6 + 32 + 0.25 * connections
        result |= {
            "idle_mb": round(idle),
            "peak_mb": round(peak_rss_mb(server)),
            "allowed_mb": round(allowed),
            "threads": [threads, server.num_threads()],
            "descriptors": [descriptors, server.num_fds()],
        }
    # gRPC's own pool may add a few threads under load.
    flat = result["threads"][1] <= threads + 8 and result["descriptors"][1] <= descriptors + 2
    ok = result["peak_mb"] <= allowed and flat and result["ledger_balances"]
    print(json.dumps({"scenario": name, "ok": ok, **result}), flush=True)
    return ok


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenarios", nargs="*", default=[*POLICIES, *RUDE, "churn"])
    parser.add_argument("--budget-mb", type=int, default=64)
    arguments = parser.parse_args()
    results = [run(name, arguments.budget_mb * 1_000_000) for name in arguments.scenarios]
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
