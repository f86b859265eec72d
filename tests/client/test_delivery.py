"""The delivery guarantee of docs/replay.md, through cut connections and killed processes."""

import contextlib
import itertools
import random
import sys
import threading
import time
from collections import Counter

import pytest
from support import ROOT, Proxy, ids, is_balanced, numbered, read_json_lines, wait_until, write


class DeafenedByData(Proxy):
    """Loses responses from the moment that the first payload passes, until it is cut."""

    _request_bytes = 0

    @property
    def request_bytes(self):
        return self._request_bytes

    @request_bytes.setter
    def request_bytes(self, total):
        self.lose_responses |= self._request_bytes <= 10_000 < total
        self._request_bytes = total


def test_a_trajectory_whose_acknowledgement_is_lost_is_not_accepted_twice(serve, connect, cleanup):
    server = serve()
    line = cleanup.enter_context(contextlib.closing(DeafenedByData(server.address)))
    direct = connect(server)
    with connect(line).writer("default") as writer:
        writer.put(numbered(0, noise=5_000))  # fits the window, which lost responses cannot renew
        wait_until(lambda: direct.stats()["default"].accepted)
        assert writer.stats().pending == 1
        line.cut()
        writer.put(numbered(1, noise=5_000))
    assert ids(direct.sample("default", 2)) == [0, 1]
    assert direct.stats()["default"].accepted == writer.stats().accepted == 2


def test_a_reader_whose_acknowledgement_is_lost_keeps_its_batches(serve, connect, proxy):
    server = serve()
    line, direct = proxy(server), connect(server)
    write(direct, range(4))
    with connect(line).batches("default", 1, prefetch=1) as batches:
        assert ids(batches.next()) == [0]
        wait_until(lambda: direct.stats()["default"].out_with_readers == 2)
        line.lose_requests = True
        assert ids(batches.next()) == [1]
        line.cut()
        assert ids(direct.sample("default", 1)) in ([2], [3])
        wait_until(lambda: direct.stats()["default"].delivered == 2)
        assert ids(batches.next()) in ([2], [3])
    assert direct.stats()["default"].delivered == 4


@pytest.mark.slow
def test_cut_connections_alone_never_lose_repeat_or_reorder(serve, connect, proxy):
    line, done, rng = proxy(serve(max_items=32)), threading.Event(), random.Random(0)
    client, count, cuts = connect(line), 6000, []

    def cut():
        while not done.wait(rng.uniform(0.02, 0.2)):
            cuts.append(line.cut())

    threads = [
        threading.Thread(target=cut),
        threading.Thread(target=write, args=(client, range(count)), kwargs={"noise": 5000}),
    ]
    for thread in threads:
        thread.start()
    try:
        with client.batches("default", 8) as batches:
            seen = [n for batch in itertools.islice(batches, count // 8) for n in ids(batch)]
            done.set()
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert seen == [*range(count)]
    assert len(cuts) >= 5
    assert client.stats()["default"].accepted == count


@pytest.mark.timeout(180)
@pytest.mark.parametrize("noise", [1000, pytest.param(50_000, id="shared", marks=pytest.mark.slow)])
def test_each_accepted_trajectory_is_consumed_once_through_kills_and_cuts(
    serve, connect, proxy, launch, tmp_path, noise
):
    server, rng, serial = serve(max_items=64), random.Random(0), itertools.count()
    line, client = proxy(server), connect(server)
    logs = {"write": [], "read": []}

    def start(role):
        number = next(serial)
        logs[role].append(log := tmp_path / f"{role}-{number}.jsonl")
        script = ROOT / "tests/chaos_worker.py"
        arguments = (role, line.address, log, number * 10**7, noise)
        return role, log, launch(sys.executable, script, *arguments)

    workers = [start(role) for role in ("write", "write", "read", "read")]
    for turn in range(12):
        role, log, program = workers[turn % 4]
        wait_until(lambda log=log: read_json_lines(log))
        for _ in range(2):
            time.sleep(rng.uniform(0, 0.2))
            line.cut()
        time.sleep(rng.uniform(0.1, 0.4))
        assert program.process.poll() is None, program.output
        program.destroy()
        workers[turn % 4] = start(role)
        assert is_balanced(client.stats()["default"])
    for _, _, program in workers:
        program.destroy()
    wait_until(lambda: (t := client.stats()["default"]).used_items == t.queued)

    sightings = [s for log in logs["read"] for batch in read_json_lines(log) for s in batch]
    if left := client.stats()["default"].queued:
        batch = client.sample("default", left)
        sightings += zip(ids(batch), batch.redelivered, strict=True)
    seen = Counter(number for number, _ in sightings)
    flushed = {n for log in logs["write"] for group in read_json_lines(log) for n in group}
    table = client.stats()["default"]

    assert len(flushed) > 200
    assert flushed <= seen.keys()
    assert len(seen) == table.accepted == table.delivered == table.sampled
    unmarked = Counter(number for number, redelivered in sightings if not redelivered)
    assert max(unmarked.values()) == 1
    # Only a killed reader's last batches come again: the one in hand and the two before it.
    in_doubt = Counter(
        number for log in logs["read"] for batch in read_json_lines(log)[-3:] for number, _ in batch
    )
    assert all(count - 1 <= in_doubt[number] for number, count in seen.items())


def test_large_trajectories_arrive_whole_and_once_though_their_pieces_are_cut_off(
    serve, connect, proxy, monkeypatch
):
    monkeypatch.setattr("headrace.client.write_link._LOW_LATENCY_SECONDS", 0)
    server = serve("--max-bytes=8MB")
    line, count = proxy(server), 30
    writing = threading.Thread(
        target=write, args=(connect(line), range(count)), kwargs={"noise": 300_000}
    )
    writing.start()
    with connect(server).batches("default", 1) as batches:
        for number in range(count):
            noise = batches.next().data["noise"][0]
            assert (noise == numbered(number, noise=300_000)["noise"]).all()
            if number == 12:
                line.cut()
    writing.join()
    assert connect(server).stats()["default"].accepted == count
