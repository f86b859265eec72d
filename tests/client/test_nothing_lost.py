"""The SDK under cancellation, garbage collection, fork and exit."""

import asyncio
import contextlib
import gc
import random
import sys
from collections import Counter

import numpy as np
import pytest
from support import ids, is_balanced, numbered, wait_until

from headrace.client import AsyncClient, Client
from headrace.client.deadline import run


async def interrupted(call, chance):
    """Cancels a call at a random moment. Returns its result in a list, or None."""
    task = asyncio.ensure_future(call)
    await asyncio.sleep(chance.choice([0, 0.0005, 0.002, 0.01, 0.05]) * chance.random())
    for _ in range(chance.choice([1, 1, 2])):
        task.cancel()
        await asyncio.sleep(0)
    await asyncio.wait([task])
    return None if task.cancelled() else [task.result()]


async def write_some(client, numbers, chance):
    writer, taken = client.writer("default"), []
    for number in numbers:
        taken += [number] * bool(await interrupted(writer.put(numbered(number)), chance))
    if await interrupted(writer.flush(), chance):
        await interrupted(writer.close(), chance)
    return taken  # otherwise the writer is garbage, with what it holds


async def read_some(client, chance):
    if chance.random() < 0.6:
        return [
            n for b in await interrupted(client.sample("default", 1), chance) or [] for n in ids(b)
        ]
    batches, found = client.batches("default", 1, prefetch=chance.randrange(3)), []
    for _ in range(chance.randrange(4)):
        found += [n for b in await interrupted(batches.next(), chance) or [] for n in ids(b)]
    await batches.acknowledge()
    if chance.random() < 0.7:
        await batches.close()
    return found


@pytest.mark.parametrize("seed", range(3))
def test_each_trajectory_is_returned_once_or_is_in_the_ledger(serve, connect, seed):
    server = serve("--on-full", "drop-oldest", max_items=24, reconnect_seconds=0.2)
    chance, taken, returned = random.Random(seed), [], []

    async def main():
        for first in range(0, 240, 40):
            async with AsyncClient(server.address) as client:
                for start in range(first, first + 40, 8):
                    taken.extend(await write_some(client, range(start, start + 8), chance))
                    for _ in range(chance.randrange(6)):
                        returned.extend(await read_some(client, chance))

    run(main())
    client = connect(server)
    wait_until(lambda: not client.stats()["default"].out_with_readers)
    if left := client.stats()["default"].queued:
        returned += ids(client.sample("default", left))
    table = client.stats()["default"]
    assert is_balanced(table)
    assert table.accepted == len(taken) > 100
    assert not Counter(returned) - Counter(taken)
    assert len(returned) == table.delivered == len(taken) - table.dropped.get("evicted", 0)


def test_writers_and_clients_that_are_garbage_send_all_and_free_their_streams(serve, connect):
    server = serve(max_streams=8)
    observer = connect(server)
    for number in range(30):
        client = Client(server.address)
        client.writer("default").put(numbered(number))
        shards = client.connection.shards
        del client
        gc.collect(0)
        wait_until(lambda shards=shards: shards.is_closed)
    assert ids(observer.sample("default", 30)) == [*range(30)]


def test_what_cannot_be_sent_is_logged_however_its_writer_ends(serve, connect, caplog):
    server = serve(max_items=1)

    async def cancelled_close():
        async with AsyncClient(server.address) as client:
            writer = client.writer("default")
            for number in range(3):
                await writer.put(numbered(number))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(writer.close(), 0.3)

    run(cancelled_close())
    assert caplog.messages == ["Closed with 2 trajectories not accepted by a server."]
    with contextlib.suppress(KeyError), connect(server, timeout=0.2).writer("default") as writer:
        writer.put(numbered(0))
        writer.step_writer(5).append({"id": 0})
        raise KeyError
    assert caplog.messages[1:] == [
        "A step writer was let go with 1 steps. Call cut().",
        "Closed with 1 trajectories not accepted by a server.",
    ]


LEAVES_ALL_OPEN = """
import asyncio, multiprocessing, os, sys
from headrace.client import AsyncClient, Client, HeadraceError

def put(*numbers):
    global writer
    writer = Client(sys.argv[1]).writer("default")
    for number in numbers:
        writer.put({"id": [number]})

async def put_and_leave():
    await AsyncClient(sys.argv[1]).writer("default").put({"id": [9]})

def in_child(work, *arguments):
    child = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    child.start()
    child.join()

in_child(put, 0, 1)
in_child(lambda: asyncio.run(put_and_leave()))
put(2, 3)
for _ in range(20):
    Client(sys.argv[1]).stats()
    if not (pid := os.fork()):
        try:
            writer.put({"id": [8]})
        except HeadraceError as error:
            print(error, flush=True)
        os._exit(0)
    os.waitpid(pid, 0)
writer.put({"id": [4]})
"""


def test_exit_flushes_or_logs_and_a_forked_writer_refuses(serve, connect, launch):
    server = serve()
    program = launch(sys.executable, "-c", LEAVES_ALL_OPEN, server.address, GRPC_VERBOSITY="NONE")
    assert program.wait() == 0
    assert program.output.count("This process was forked") == 20
    client = connect(server)
    found = ids(client.sample("default", client.stats()["default"].queued))
    assert [number for number in found if number != 9] == [0, 1, 2, 3, 4]
    assert 9 in found or "Closed with 1 trajectories not accepted" in program.output


def test_an_empty_field_does_not_make_a_trajectory_empty(serve, connect):
    client = connect(serve())
    with client.writer("default") as writer:
        writer.put({"id": [1, 2], "events": np.ones((1, 2), "i2"), "none": np.ones((2, 0))})
        writer.put({"id": [3, 4], "events": [], "none": np.ones((2, 0))})
    batch = client.sample("default", 2)
    assert (batch.steps.tolist(), batch.lengths["events"].tolist()) == ([1, 2], [1, 0])
    assert batch.data["none"].shape == (2, 2, 0)
