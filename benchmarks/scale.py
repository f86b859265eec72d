"""One shard serves 16, 256 and 1,024 simulated actors, which replay StarPilot and watch weights.

    python benchmarks/scale.py [ACTORS...]

Each actor is an SDK client with a connection of its own, and writes as fast as it is let. Each
count gets a new server and four phases, so that the costs come apart: idle, trajectories alone,
weights alone, and both. Each line printed is JSON. The exit status is 1 if a ledger is wrong.

Trajectories are encoded once and then written as opaque bytes, which is all that a server sees of
them anyway. Bytes on the wire are the loopback interface's, so nothing else may be using it.
The actors need about 4 GB of memory at 1,024.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import math
import multiprocessing
import sys
import time
from typing import NamedTuple

import numpy as np
import psutil
import uvloop
from harness import peak_rss_mb, replay_server, rss_mb

from headrace.client import AsyncClient
from headrace.core.codec import Codec, signature_of
from headrace.core.spaces import EnvConfig
from headrace.envs.factory import make_envs
from headrace.replay.config import allow_many_connections

TABLE, BUDGET_MB, WEIGHTS_BYTES = "default", 64, 2_500_000
ENVS, UNROLL, RECORDED_UNROLLS, BATCH = 16, 32, 16, 64
BUFFER_BYTES = 500_000
"""Two messages' worth. At the default, emptying 1,024 buffers would take longer than a phase."""
PATIENCE_SECONDS = 120


def record():
    """Random play on all easy levels, as the payloads that an actor would send."""
    config = EnvConfig(id="procgen:starpilot", args={"distribution_mode": "easy"})
    rng, payloads = np.random.default_rng(0), []
    with contextlib.closing(make_envs(config, None, ENVS, seed=0)) as env:
        ids, first, _ = env.receive().rows[""]
        (action,), ((name, frame),) = env.spaces.actions, first.items()
        frames = [frame.copy()]
        for _ in range(RECORDED_UNROLLS):
            frames, rows = frames[-1:], []
            for actions in rng.integers(0, 15, (UNROLL, ENVS)):
                env.send("", ids, {action: actions})
                _, observations, step = env.receive().rows[""]
                frames.append(observations[name].copy())
                rows.append((actions, step.rewards.copy(), step.terminated.copy()))
            actions, rewards, ends = (np.stack(column, 1) for column in zip(*rows, strict=True))
            fields = {
                name: np.stack(frames, 1),
                action: actions,
                "reward": rewards,
                "terminated": ends,
                "truncated": np.zeros_like(ends),
                "policy_version": np.ones_like(actions),
                "log_prob": -rng.random(actions.shape, np.float32),
                "discounted_return": rewards.cumsum(1),
            }
            payloads += [encode({k: v[n] for k, v in fields.items()}) for n in range(ENVS)]
    return payloads


def encode(trajectory):
    codec = Codec(signature_of(trajectory))
    return np.frombuffer(codec.encode(codec.arrays(trajectory)), np.uint8)


class Actor:
    def __init__(self, address, number, payloads):
        self.client = AsyncClient(address, timeout=PATIENCE_SECONDS)
        self.writer = self.client.writer(TABLE, producer=str(number), buffer_bytes=BUFFER_BYTES)
        self.payloads = itertools.islice(itertools.cycle(payloads), number, None)
        self.version, self.written, self.arrivals = 0, 0, []

    async def write(self, goes_on):
        """At least one trajectory, and returns once all are accepted."""
        for payload in self.payloads:
            await self.writer.put({"payload": payload}, policy_version=self.version, steps=UNROLL)
            self.written += 1
            if not goes_on():
                break
        await self.writer.flush()

    async def watch(self):
        while True:
            weights = await self.client.weights(newer_than=self.version, timeout=math.inf)
            self.version = weights.version
            del weights  # or each actor would hold a copy while it waits
            self.arrivals.append((self.version, time.monotonic()))


class Crowd:
    """Actors on one event loop. Its public coroutines are the orders that it takes."""

    def __init__(self, address, numbers, payloads, tasks):
        self._actors, self._tasks = [Actor(address, n, payloads) for n in numbers], tasks
        self._is_writing, self._writing = False, []

    async def connect(self):
        await asyncio.gather(*(actor.write(lambda: False) for actor in self._actors))
        for actor in self._actors:
            self._tasks.create_task(actor.watch())

    async def write(self):
        self._is_writing = True
        self._writing = [
            self._tasks.create_task(actor.write(lambda: self._is_writing)) for actor in self._actors
        ]

    async def pause(self):
        """Returns how many trajectories each actor has ever written."""
        self._is_writing = False
        await asyncio.gather(*self._writing)
        return [actor.written for actor in self._actors]

    async def arrivals(self, version):
        """Once all have `version`, returns when each got which."""
        while any(actor.version < version for actor in self._actors):
            await asyncio.sleep(0.02)
        return [actor.arrivals for actor in self._actors]


def host_crowd(pipe, address, numbers, payloads):
    async def obey():
        async with asyncio.TaskGroup() as tasks:
            crowd = Crowd(address, numbers, payloads, tasks)
            while True:
                order, *arguments = await asyncio.to_thread(pipe.recv)
                pipe.send(await getattr(crowd, order)(*arguments) or [])

    allow_many_connections()
    uvloop.run(obey())


@contextlib.contextmanager
def crowds(address, count, processes, payloads):
    """Yields a function that gives all crowds an order, and joins their answers."""
    context, hosts = multiprocessing.get_context("spawn"), {}

    async def order(*message):
        for pipe in hosts:
            pipe.send(message)
        async with asyncio.timeout(PATIENCE_SECONDS):
            return [each for pipe in hosts for each in await asyncio.to_thread(pipe.recv)]

    try:
        for place in range(processes):
            ours, theirs = context.Pipe()
            arguments = (theirs, address, range(place, count, processes), payloads)
            hosts[ours] = context.Process(target=host_crowd, args=arguments, daemon=True)
            hosts[ours].start()
            theirs.close()
        yield order
    finally:
        for host in hosts.values():
            host.kill()
            host.join()


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    wire_bytes: int
    steps: int

    def __sub__(self, earlier):
        return Usage(*(now - then for now, then in zip(self, earlier, strict=True)))

    @property
    def cores(self):
        return round(self.cpu_seconds / self.seconds, 3)


class Trial:
    """Plays the learner, and measures the server."""

    def __init__(self, server, client, order):
        self._server, self._client, self._order = server, client, order
        self._weights = np.random.default_rng(0).bytes(WEIGHTS_BYTES)
        self._published, self._read = {}, 0

    async def read(self):
        async with self._client.batches(TABLE, BATCH, timeout=math.inf) as batches:
            async for batch in batches:
                self._read += len(batch)

    async def connect(self):
        await self._order("connect")
        await self._order("arrivals", await self._publish())

    async def idle(self, seconds):
        before = self._usage()
        await asyncio.sleep(seconds)
        return {
            "server_cores": (self._usage() - before).cores,
            "server_rss_mb": round(rss_mb(self._server)),
        }

    async def trajectories_alone(self, seconds):
        # From rest to rest, so that each step counted has gone both in and out.
        before = self._usage()
        _, traffic = await self._measure_traffic(asyncio.sleep, seconds)
        await self._order("pause")
        await self._drain()
        used = self._usage() - before
        return traffic | {
            "server_cpu_us_per_step": round(1e6 * used.cpu_seconds / used.steps, 2),
            "wire_bytes_per_step_each_way": round(used.wire_bytes / used.steps / 2),
            "server_peak_rss_mb": round(peak_rss_mb(self._server)),
        }

    async def weights_alone(self, seconds):
        """Each version follows once all have the one before, so that none is skipped."""
        before, first = self._usage(), len(self._published) + 1
        while True:
            arrivals = await self._order("arrivals", await self._publish())
            if (used := self._usage() - before).seconds >= seconds:
                break
        spread = self._spread(arrivals, first)
        # A version's upload is counted in, and costs about as much as one download.
        transfers = spread["downloads"] + spread["versions"]
        return spread | {
            "server_cores": used.cores,
            "server_cpu_ms_per_download": round(1e3 * used.cpu_seconds / transfers, 2),
            "wire_bytes_per_download": round(used.wire_bytes / transfers),
            "server_peak_rss_mb": round(peak_rss_mb(self._server)),
        }

    async def both(self, seconds, period):
        async def publish_regularly(seconds):
            for _ in range(math.ceil(seconds / period)):
                await asyncio.gather(self._publish(), asyncio.sleep(period))

        first = len(self._published) + 1
        used, traffic = await self._measure_traffic(publish_regularly, seconds)
        ended = time.monotonic()
        await self._order("pause")  # a crowd would take minutes to get the last version
        arrivals = await self._order("arrivals", len(self._published))
        begun = self._published[first]
        downloads = sum(begun < at < ended for history in arrivals for _, at in history)
        return traffic | {
            "downloads_per_second": round(downloads / used.seconds, 1),
            "seconds_between_an_actors_versions": round(len(arrivals) * used.seconds / downloads),
            "server_peak_rss_mb": round(peak_rss_mb(self._server)),
        }

    async def ledger_balances(self):
        """Against the actors' own counts and the reader's too, with nothing dropped."""
        written = await self._order("pause")
        table = await self._drain()
        return (
            sorted(written) == sorted(each.accepted for each in table.producers.values())
            and table.accepted == table.delivered + table.queued + table.out_with_readers
            and table.delivered == self._read
        )

    async def _measure_traffic(self, wait, seconds):
        await self._start_writers()
        earlier, before = (await self._table()).producers, self._usage()
        await wait(seconds)
        used, later = self._usage() - before, (await self._table()).producers
        shares = np.array([each.accepted - earlier[name].accepted for name, each in later.items()])
        return used, {
            "steps_per_second": round(used.steps / used.seconds),
            "server_cores": used.cores,
            "trajectories_per_writer": [int(n) for n in np.quantile(shares, [0, 0.5, 1])],
            "jain_fairness": round(float(shares.mean() ** 2 / np.mean(shares**2)), 3),
        }

    async def _start_writers(self):
        """Returns once each has been served, since filling their buffers takes seconds."""
        at_rest = (await self._table()).producers
        await self._order("write")
        while True:
            await asyncio.sleep(0.5)
            producers = (await self._table()).producers
            if all(each.accepted > at_rest[name].accepted for name, each in producers.items()):
                return

    def _spread(self, arrivals, first):
        """How long the versions from `first` took to reach an actor, or be overtaken there."""
        published = [(v, at) for v, at in self._published.items() if v >= first]
        waits = [
            next(then for got, then in history if got >= version) - at
            for history in arrivals
            for version, at in published
        ]
        return {
            "versions": len(published),
            "downloads": sum(got >= first for history in arrivals for got, _ in history),
            "median_seconds_to_watcher": round(float(np.median(waits)), 3),
            "longest_seconds_to_watcher": round(max(waits), 3),
        }

    async def _publish(self):
        version = len(self._published) + 1
        self._published[version] = time.monotonic()
        await self._client.publish_weights(self._weights, version)
        return version

    async def _drain(self):
        while (table := await self._table()).out_with_readers or table.queued >= BATCH:
            await asyncio.sleep(0.05)
        return table

    async def _table(self):
        return (await self._client.stats())[TABLE]

    def _usage(self):
        cpu, loopback = self._server.cpu_times(), psutil.net_io_counters(pernic=True)["lo"]
        steps = self._read * UNROLL
        return Usage(time.monotonic(), cpu.user + cpu.system, loopback.bytes_sent, steps)


async def measure(count, payloads, arguments):
    seconds = arguments.seconds
    with (
        replay_server(f"--max-bytes={BUDGET_MB}MB") as server,
        crowds(server.address, count, arguments.processes, payloads) as order,
    ):
        async with (
            asyncio.timeout(5 * (seconds + PATIENCE_SECONDS)),
            AsyncClient(server.address, timeout=PATIENCE_SECONDS) as client,
            asyncio.TaskGroup() as tasks,
        ):
            # As docs/replay.md states it, with four versions of the weights.
            bound = rss_mb(server) + 1.1 * BUDGET_MB + 32 + 0.25 * count + 4 * WEIGHTS_BYTES / 1e6
            trial = Trial(server, client, order)
            reading = tasks.create_task(trial.read())
            await trial.connect()
            result = {
                "actors": count,
                "bound_mb": round(bound),
                "connections": sum(bool(c.raddr) for c in server.net_connections("tcp")),
                "idle": await trial.idle(seconds / 2),
                "trajectories_alone": await trial.trajectories_alone(seconds),
                "weights_alone": await trial.weights_alone(seconds / 2),
                "both": await trial.both(seconds, arguments.publish_every),
                "ledger_balances": await trial.ledger_balances(),
            }
            reading.cancel()
    rates = [result[phase]["steps_per_second"] for phase in ("both", "trajectories_alone")]
    print(json.dumps(result | {"share_with_weights": round(rates[0] / rates[1], 2)}), flush=True)
    return result["ledger_balances"]


async def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("counts", type=int, nargs="*", default=[16, 256, 1024], metavar="ACTORS")
    parser.add_argument("--seconds", type=float, default=20, help="of a phase with trajectories")
    parser.add_argument("--publish-every", type=float, default=5, metavar="SECONDS")
    parser.add_argument("--processes", type=int, default=1, help="that the actors are spread over")
    arguments = parser.parse_args()
    payloads = record()
    setup = {
        "payload_bytes_per_step": round(np.mean([len(each) for each in payloads]) / UNROLL),
        "steps_per_trajectory": UNROLL,
        "trajectories_per_batch": BATCH,
        "budget_mb": BUDGET_MB,
        "weights_bytes": WEIGHTS_BYTES,
    }
    print(json.dumps(setup), flush=True)
    results = [await measure(count, payloads, arguments) for count in arguments.counts]
    return all(results)


if __name__ == "__main__":
    sys.exit(not uvloop.run(main()))
