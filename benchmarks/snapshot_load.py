"""Traffic and memory while a full 1 GB table is saved again and again, and then restored.

    python benchmarks/snapshot_load.py

Each line printed is JSON.
"""

import itertools
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import peak_rss_mb, replay_server, rss_mb

from headrace.client import Client

BUDGET, ITEM_BYTES, SECONDS = 1_000_000_000, 100_000, 15
TABLE = (f"--max-bytes={BUDGET}", "--set=replay.sampler=uniform")


def traffic(client):
    """Writes a trajectory and samples one, over and over. Returns how long each round took."""
    item = {"noise": np.random.default_rng(0).integers(0, 256, (100, ITEM_BYTES // 100), np.uint8)}
    with client.writer("default") as writer, client.batches("default", 1) as batches:
        for _ in range(BUDGET // ITEM_BYTES):
            writer.put(item)
        writer.flush()
        marks = [time.monotonic()]
        while marks[-1] - marks[0] < SECONDS:
            writer.put(item)
            writer.flush()
            batches.next()
            marks.append(time.monotonic())
    return [after - before for before, after in itertools.pairwise(marks)]


def main():
    with tempfile.TemporaryDirectory() as folder:
        saving = (f"--snapshot-dir={folder}", "--set=replay.snapshot_seconds=1")
        for flags in ((), saving):
            with replay_server(*TABLE, *flags) as server, Client(server.address) as client:
                idle, rounds = rss_mb(server), traffic(client)
                names = [path.stem for path in Path(folder).glob("*.snapshot")]
                result = {
                    "snapshots": max(map(int, names), default=0),
                    "rounds_per_second": round(len(rounds) / sum(rounds)),
                    "slowest_round_ms": round(1000 * max(rounds)),
                    "peak_above_idle_mb": round(peak_rss_mb(server) - idle),
                }
                before, started = client.stats()["default"], time.monotonic()
                server.terminate()
                assert server.wait(120) == 0
                print(
                    json.dumps(result | {"seconds_to_stop": round(time.monotonic() - started, 1)})
                )
        started = time.monotonic()
        with replay_server(*TABLE, saving[0]) as server, Client(server.address) as client:
            result = {
                "seconds_to_restore": round(time.monotonic() - started, 1),
                "peak_above_idle_mb": round(peak_rss_mb(server) - idle),
                "stats_are_the_same": client.stats()["default"] == before,
            }
            print(json.dumps(result))


if __name__ == "__main__":
    main()
