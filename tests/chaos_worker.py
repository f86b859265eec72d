"""A writer or a reader that logs what it knows, a line at a time, until it is killed."""

import itertools
import json
import sys
from pathlib import Path

from support import ids, numbered

from headrace.client import Client


def write(client, note, first, noise):
    with client.writer("default") as writer:
        for start in itertools.count(first, 5):
            for number in range(start, start + 5):
                writer.put(numbered(number, noise=noise))
            writer.flush()
            note(list(range(start, start + 5)))


def read(client, note, _, noise):
    with client.batches("default", 4) as batches:
        for batch in batches:
            for number, got in zip(ids(batch), batch.data["noise"], strict=True):
                assert (got == numbered(number, noise=noise)["noise"]).all()
            note(list(zip(ids(batch), batch.redelivered.tolist(), strict=True)))


if __name__ == "__main__":
    role, address, log, first, noise = sys.argv[1:]
    with Client(address) as client, Path(log).open("w", buffering=1) as lines:
        {"write": write, "read": read}[role](
            client, lambda value: lines.write(json.dumps(value) + "\n"), int(first), int(noise)
        )
