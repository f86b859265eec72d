"""The limit on concurrent downloads of weights, and their throttling under congestion."""

import asyncio
import contextlib
from types import SimpleNamespace

from headrace.replay import weights


@contextlib.asynccontextmanager
async def downloads(server, count, size, seconds):
    """Starts `count` downloads, and yields the list of those that have been admitted."""
    limiter, begun = (
        weights.DownloadLimiter(lambda: server.is_congested, lambda: server.received),
        [],
    )

    async def download(number):
        async with limiter.take(size):
            begun.append(number)
            await asyncio.sleep(seconds)

    tasks = [asyncio.create_task(download(number)) for number in range(count)]
    yield begun
    for task in tasks:
        task.cancel()


async def expect_begun(begun, count):
    async with asyncio.timeout(20):
        while len(begun) < count:
            await asyncio.sleep(0.01)
    await asyncio.sleep(0.1)
    assert begun == [*range(count)]


def test_stalled_downloads_hold_their_places_only_for_a_while(monkeypatch):
    async def run(grace, expected):
        monkeypatch.setattr(weights, "_GRACE_SECONDS", grace)
        async with downloads(SimpleNamespace(is_congested=False, received=0), 20, 1, 99) as begun:
            await expect_begun(begun, expected)

    asyncio.run(run(99, 8))
    asyncio.run(run(0.05, 20))


def test_under_congestion_weights_go_out_as_trajectories_come_in():
    async def run():
        server, size = SimpleNamespace(is_congested=True, received=10**15), 10**10
        async with downloads(server, 30, size, 0) as begun:
            await expect_begun(begun, 9)  # the most that unused allowance can add up to
            server.received += 12 * size
            await expect_begun(begun, 12)
            server.is_congested = False
            await expect_begun(begun, 30)

    asyncio.run(run())
