"""The writer, reader and Reverb server of versus_reverb.py. Runs in either system's environment.

    python queue_roles.py SYSTEM ROLE ADDRESS DATA.npy WRITERS AMOUNT

Writers and the reader count trajectories, and print the count for each line on standard input.
"""

import itertools
import os
import sys
import threading

import numpy as np

BATCH, STEP_BATCH = 16, 256
STEP_FIELDS = {"obs": slice(0, 17), "action": slice(17, 23), "reward": 23, "next": slice(24, 41)}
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

    def write_steps(self, address, steps):
        from headrace.client import Client

        with Client(address) as client, client.writer("default") as writer:
            for step in steps:
                writer.put({name: value[None] for name, value in step.items()})

    def learn(self, address, step, priorities):
        from headrace.client import Client

        client = Client(address)
        for batch in client.batches("default", STEP_BATCH):
            client.update_priorities("default", batch.keys, priorities())
            yield batch.data["obs"][:, 0]


class Reverb:
    def serve(self, address, capacity, is_prioritized):
        import reverb

        table = reverb.Table.queue("default", capacity)
        if is_prioritized:
            selectors = (reverb.selectors.Prioritized(0.6), reverb.selectors.Fifo())
            table = reverb.Table("default", *selectors, capacity, reverb.rate_limiters.MinSize(1))
        port = int(address.rpartition(":")[2])
        server = reverb.Server([table], port=port)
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

    def write_steps(self, address, steps):
        import reverb

        with reverb.Client(address).trajectory_writer(1) as writer:
            for step in steps:
                writer.append(step)
                writer.create_item("default", 1.0, {k: writer.history[k][-1] for k in step})
                writer.flush(128)

    def learn(self, address, step, priorities):
        import reverb
        import tensorflow as tf

        client = reverb.Client(address)
        dataset = reverb.TrajectoryDataset(
            *(address, "default"),
            {name: tf.as_dtype(value.dtype) for name, value in step.items()},
            {name: tf.TensorShape(value.shape) for name, value in step.items()},
            max_in_flight_samples_per_worker=2 * STEP_BATCH,
        )
        for batch in dataset.batch(STEP_BATCH).as_numpy_iterator():
            updates = zip(batch.info.key.tolist(), priorities().tolist(), strict=True)
            client.mutate_priorities("default", dict(updates))
            yield batch.data["obs"]


def count(amounts):
    total = [0]
    counts.append(total)
    for amount in amounts:
        total[0] += amount


def checked(batches, items, size=BATCH):
    """Compares a sample of what arrives with what was sent."""
    known = {item.tobytes() for item in items}
    for number, batch in enumerate(batches):
        assert batch.shape == (size, *items[0].shape)
        assert number % 64 or batch[-1].tobytes() in known
        yield size


def main():
    name, role, address, path, writers, amount = sys.argv[1:]
    system, writers, amount = (
        {"headrace": Headrace, "reverb": Reverb}[name](),
        int(writers),
        int(amount),
    )
    if role.startswith("serve"):
        system.serve(address, amount, role == "serve-prioritized")
    items = list(np.load(path))
    if role == "fill":
        return count(system.write(address, items, amount, 8))
    if role == "learn":
        steps = [{name: item[part] for name, part in STEP_FIELDS.items()} for item in items]
        system.write_steps(address, steps)
        rng = np.random.default_rng(0)
        batches = system.learn(address, steps[0], lambda: rng.exponential(size=STEP_BATCH))
        jobs = [checked(batches, [step["obs"] for step in steps], STEP_BATCH)]
    elif role == "read":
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
