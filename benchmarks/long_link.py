"""One writer uploads over round trips of 0, 2, 10 and 40 ms, to a table that a reader empties.

    python benchmarks/long_link.py [MILLISECONDS...]

A relay on loopback delays the writer's bytes, both ways. Writer and server have their default
settings. Each line printed is JSON.
"""

import argparse
import asyncio
import json
import multiprocessing
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import uvloop
from harness import peak_rss_mb, replay_server, rss_mb

from headrace.client import Client

BUDGET_MB, TRAJECTORY_BYTES, BATCH = 64, 250_000, 16


def relay(target, delay, pipe):
    async def carry(reader, writer):
        chunks = asyncio.Queue()

        async def deliver():
            while True:
                due, data = await chunks.get()
                if due > time.monotonic():
                    await asyncio.sleep(due - time.monotonic())
                writer.write(data)
                await writer.drain()

        delivering = asyncio.create_task(deliver())
        while data := await reader.read(1 << 20):
            chunks.put_nowait((time.monotonic() + delay, data))
        delivering.cancel()
        writer.close()

    async def join(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*target.split(":"), limit=1 << 20)
        await asyncio.gather(
            carry(reader, far_writer), carry(far_reader, writer), return_exceptions=True
        )

    async def main():
        server = await asyncio.start_server(join, "127.0.0.1", 0, limit=1 << 20)
        pipe.send(f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
        await server.serve_forever()

    uvloop.run(main())


def read(address):
    for _ in Client(address).batches("default", BATCH):
        pass


def upload(address, seconds):
    """Megabytes a second, after two seconds in which the window opens."""
    noise = np.random.default_rng(0).integers(0, 256, (1, TRAJECTORY_BYTES), np.uint8)
    is_over = threading.Event()
    with Client(address) as client, client.writer("default") as writer:

        def write():
            while not is_over.is_set():
                writer.put({"noise": noise})

        (thread := threading.Thread(target=write)).start()
        time.sleep(2)
        before, started = writer.stats().accepted, time.monotonic()
        time.sleep(seconds)
        rate = (writer.stats().accepted - before) / (time.monotonic() - started)
        is_over.set()
        thread.join()
    return rate * TRAJECTORY_BYTES / 1e6


def measure(milliseconds, seconds, writers):
    """With `None` for `milliseconds`, there is no relay."""
    context = multiprocessing.get_context("spawn")
    with replay_server(f"--max-bytes={BUDGET_MB}MB") as server:
        idle, address = rss_mb(server), server.address
        others = [context.Process(target=read, args=[address], daemon=True)]
        ours, theirs = context.Pipe()
        if milliseconds is not None:
            arguments = (address, milliseconds / 2000, theirs)
            others.append(context.Process(target=relay, args=arguments, daemon=True))
        try:
            for process in others:
                process.start()
            target = address if milliseconds is None else ours.recv()
            with ThreadPoolExecutor(writers) as threads:
                rate = sum(threads.map(upload, [target] * writers, [seconds] * writers))
        finally:
            for process in others:
                process.kill()
                process.join()
        return rate, peak_rss_mb(server), idle + 1.1 * BUDGET_MB + 32 + (writers + 1) * 0.25


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("milliseconds", type=float, nargs="*", default=[0, 2, 10, 40])
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--writers", type=int, default=1)
    arguments = parser.parse_args()
    links = [None, *arguments.milliseconds]
    rounds = [
        [measure(link, arguments.seconds, arguments.writers) for link in links]
        for _ in range(arguments.rounds)
    ]
    direct = statistics.median(results[0][0] for results in rounds)
    for link, results in zip(links, zip(*rounds, strict=True), strict=True):
        rates, peaks, bounds = zip(*results, strict=True)
        row = {
            "round_trip_ms": link,
            "mb_per_second": [round(rate) for rate in rates],
            "share_of_direct": round(statistics.median(rates) / direct, 2),
            "peak_rss_mb": round(max(peaks)),
            "bound_mb": round(min(bounds)),
        }
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
