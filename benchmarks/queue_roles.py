"""The writer, reader and Reverb server of versus_reverb.py. Runs in either system's environment.

    python queue_roles.py SYSTEM ROLE ADDRESS DATA.npy WRITERS AMOUNT

Writers and the reader count trajectories, and print the count for each line on standard input.
"""

import itertools
import os
import sys
import threading

import numpy as np

BATCH = 16
counts = []


class Headrace:
    def write(self, address, items, limit, in_flight):
        from headrace.client import Client

        with Client(address) as client, client.writer("default") as writer:
            for item in itertools.islice(itertools.cycle(items), limit):
                writer.put({"obs": item})
                yield 1

    def read(self, address, item):
        from headrace.client import Client

        for batch in Client(address).batches("default", BATCH):
            yield batch.data["obs"]


class Reverb:
    def serve(self, address, capacity):
        import reverb

        port = int(address.rpartition(":")[2])
        server = reverb.Server([reverb.Table.queue("default", capacity)], port=port)
        print("ready", flush=True)
        server.wait()

    def write(self, address, items, limit, in_flight):
        import reverb

        with reverb.Client(address).trajectory_writer(1) as writer:
            for item in itertools.islice(itertools.cycle(items), limit):
                writer.append({"obs": item})
                writer.create_item("default", 1.0, {"obs": writer.history["obs"][-1]})
                writer.flush(in_flight)
                yield 1

    def read(self, address, item):
        import reverb
        import tensorflow as tf

        dataset = reverb.TrajectoryDataset(
            *(address, "default"),
            *({"obs": tf.as_dtype(item.dtype)}, {"obs": tf.TensorShape(item.shape)}),
            max_in_flight_samples_per_worker=2 * BATCH,
        )
        for batch in dataset.batch(BATCH).as_numpy_iterator():
            yield batch.data["obs"]


def count(amounts):
    total = [0]
    counts.append(total)
    for amount in amounts:
        total[0] += amount


def checked(batches, items):
    """Compares a sample of what arrives with what was sent."""
    known = {item.tobytes() for item in items}
    for number, batch in enumerate(batches):
        assert batch.shape == (BATCH, *items[0].shape)
        assert number % 64 or batch[-1].tobytes() in known
        yield BATCH


def main():
    name, role, address, path, writers, amount = sys.argv[1:]
    system, writers, amount = (
        {"headrace": Headrace, "reverb": Reverb}[name](),
        int(writers),
        int(amount),
    )
    if role == "serve":
        system.serve(address, amount)
    items = list(np.load(path))
    if role == "fill":
        return count(system.write(address, items, amount, 8))
    if role == "read":
        jobs = [checked(system.read(address, items[0]), items)]
    else:
        jobs = [system.write(address, items, None, amount) for _ in range(writers)]
    threading.excepthook = lambda failure: (print(failure, file=sys.stderr), os._exit(1))
    for job in jobs:
        threading.Thread(target=count, args=[job], daemon=True).start()
    for _ in sys.stdin:
        print(sum(total[0] for total in counts), flush=True)
    return os._exit(0)


if __name__ == "__main__":
    main()
