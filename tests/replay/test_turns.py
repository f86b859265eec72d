"""Who may download weights, and when."""

import asyncio
import contextlib
from types import SimpleNamespace

from headrace.replay import weights as turns


@contextlib.asynccontextmanager
async def downloads(server, count, size, seconds):
    """Yields the numbers of those that have begun."""
    line, begun = turns.Turns(lambda: server.is_crowded, lambda: server.received), []

    async def download(number):
        async with line.take(size):
            begun.append(number)
            await asyncio.sleep(seconds)

    tasks = [asyncio.create_task(download(number)) for number in range(count)]
    yield begun
    for task in tasks:
        task.cancel()


async def settle(begun, count):
    async with asyncio.timeout(20):
        while len(begun) < count:
            await asyncio.sleep(0.01)
    await asyncio.sleep(0.1)
    assert begun == [*range(count)]


def test_stalled_downloads_hold_their_turns_only_for_a_while(monkeypatch):
    async def run(grace, expected):
        monkeypatch.setattr(turns, "_GRACE_SECONDS", grace)
        async with downloads(SimpleNamespace(is_crowded=False, received=0), 20, 1, 99) as begun:
            await settle(begun, expected)

    asyncio.run(run(99, 8))
    asyncio.run(run(0.05, 20))


def test_beside_a_crowd_weights_go_out_as_trajectories_come_in():
    async def run():
        server, size = SimpleNamespace(is_crowded=True, received=10**15), 10**10
        async with downloads(server, 30, size, 0) as begun:
            await settle(begun, 9)  # what may be saved up
            server.received += 12 * size
            await settle(begun, 12)
            server.is_crowded = False
            await settle(begun, 30)

    asyncio.run(run())
