"""The cost of a table's operations at 100,000 and at 1,000,000 items, with no network.

    python benchmarks/table_scaling.py

One cycle inserts an item into a full table, draws one, updates its priority and acknowledges it.
Each line printed is JSON, with the median microseconds a cycle at each size.
"""

import gc
import json
import random
import statistics
import time

from headrace.replay.config import TableConfig
from headrace.replay.ledger import Item, Ledger, WriterAccount
from headrace.replay.table import Table

SIZES, CYCLES, ROUNDS = (100_000, 1_000_000), 10_000, 9
TABLES = [
    ("fifo", "block"),
    ("lifo", "drop-oldest"),
    ("uniform", "drop-oldest"),
    ("uniform", "fair-share"),
    ("prioritized", "drop-oldest"),
    ("prioritized", "drop-lowest-priority"),
]


class Bench:
    def __init__(self, sampler, policy, size):
        config = TableConfig(sampler=sampler, on_full=policy, max_items=size, max_bytes="8GB")
        self.rng = random.Random(0)
        self.table = Table("t", config, Ledger(256), time.monotonic, self.rng)
        self.authors = [WriterAccount(self.table.ledger.producer(str(n))) for n in range(256)]
        for _ in range(size):
            self.insert()

    def insert(self):
        # A new item has the highest priority, as in prioritized replay.
        item = Item(self.rng.choice(self.authors), 100, 1, 0, 1.0, (b"",))
        self.table.reserve(item)
        self.table.commit(item)

    def microseconds_a_cycle(self):
        table, started = self.table, time.process_time()
        for _ in range(CYCLES):
            item = table.draw().item
            table.note_sent(item)
            table.set_priorities([(item.key, self.rng.random())])
            table.acknowledge(item)
            self.insert()
        return (time.process_time() - started) / CYCLES * 1e6


def main():
    for sampler, policy in TABLES:
        benches = [Bench(sampler, policy, size) for size in SIZES]
        gc.collect()
        rounds = [[bench.microseconds_a_cycle() for bench in benches] for _ in range(ROUNDS)]
        small, large = map(statistics.median, zip(*rounds, strict=True))
        costs = {
            "microseconds": [round(small, 1), round(large, 1)],
            "ratio": round(large / small, 2),
        }
        print(json.dumps({"sampler": sampler, "on_full": policy, **costs}), flush=True)


if __name__ == "__main__":
    main()
