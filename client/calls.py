"""Single calls to whichever shards answer, tried again until a deadline."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from .deadline import Deadline, Signal
from .shards import CALL_ERRORS, Shard, Shards

Answer = TypeVar("Answer")

RETRY_SECONDS = 0.1
STRAGGLER_SECONDS = 1.0
"""Once one shard has answered, how long the others get, so that a frozen one costs little."""


async def known_shards(shards: Shards, deadline: Deadline, awaited: str) -> list[Shard]:
    shards.check_open()
    if shards.farewells:  # so that a call sees what an earlier `sample` did
        await asyncio.wait(shards.farewells, timeout=min(STRAGGLER_SECONDS, deadline.left()))
        shards.check_open()
    if not shards.known:
        changed = Signal()
        shards.listen(changed.notify)
        try:
            seconds = deadline.for_rpc() or deadline.left()
            if not await changed.until(lambda: shards.known or shards.is_closed, seconds):
                raise deadline.error(awaited, shards.unresolved)
            shards.check_open()
        finally:
            shards.forget(changed.notify)
    return shards.known


async def ask_all(
    shards: Shards,
    ask: Callable[[Shard], Awaitable[Answer]],
    deadline: Deadline,
    awaited: str,
    is_enough: Callable[[list[Answer]], bool] = lambda _: False,
) -> list[Answer]:
    """The answers of the shards that can be reached, which is at least one."""
    answers: list[Answer] = []
    troubles: dict[Shard, str] = {}

    async def ask_one(shard: Shard) -> None:
        try:
            answers.append(await ask(shard))
        except CALL_ERRORS as error:
            troubles[shard] = shard.trouble(error)

    while True:
        known = await known_shards(shards, deadline, awaited)
        tasks = pending = {asyncio.create_task(ask_one(shard)) for shard in known}
        try:
            while pending and not answers:
                _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            stragglers = Deadline(STRAGGLER_SECONDS, 0)
            while pending and not is_enough(answers) and (left := stragglers.left()):
                _, pending = await asyncio.wait(
                    pending, timeout=left, return_when=asyncio.FIRST_COMPLETED
                )
        finally:
            errors = [t.exception() for t in tasks if not t.cancel() and not t.cancelled()]
        for error in filter(None, errors):
            raise error
        if answers:
            return answers
        if not deadline.left():
            raise deadline.error(awaited, troubles.values())
        await asyncio.sleep(min(RETRY_SECONDS, deadline.left()))
