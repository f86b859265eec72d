import shutil
import struct
import zlib

import numpy as np
import pytest
from support import ROOT, ids, is_balanced, numbered, wait_until, write
from tables import fill

from headrace.replay import snapshots
from headrace.replay.config import ReplayConfig
from headrace.replay.state import State


@pytest.fixture
def saved(tmp_path):
    return lambda: sorted((tmp_path / "saved").glob("*.snapshot"))


@pytest.fixture
def restart(serve):
    return lambda *flags, **settings: serve("--snapshot-dir", "saved", *flags, **settings)


def test_restarts_keep_items_priorities_limiter_ledger_and_weights(restart, connect):
    tables = {
        "queue": {"max_items": 6, "on_full": "drop-oldest"},
        "ranked": {"sampler": "prioritized", "samples_per_insert": 2, "ratio_tolerance": 4},
    }
    server = restart(tables=tables)
    with connect(server) as client:
        write(client, range(8), "queue", noise=100_000)
        assert ids(client.sample("queue", 1)) == [2]
        write(client, range(2), "ranked")
        client.update_priorities("ranked", client.sample("ranked", 1).keys, [3.0])
        client.publish_weights(b"weights", 7, metadata={"a": "b"})
        ticket, before = client.draw_ticket(), client.stats()
        never_acknowledged = client.batches("queue", 2)
        assert ids(never_acknowledged.next()) == [3, 4]
        assert server.stop() == 0
    assert restart(tables=tables).stop() == 0

    client = connect(restart(tables=tables))
    assert client.stats() == before
    assert (client.weights().data, client.weights().metadata) == (b"weights", {"a": "b"})
    assert client.draw_ticket() > ticket
    batch = client.sample("queue", 5)
    assert ids(batch) == [3, 4, 5, 6, 7]
    assert np.array_equal(batch.data["noise"][0], numbered(3, noise=100_000)["noise"])
    assert set(client.sample("ranked", 5).probabilities) <= {0.25, 0.75}
    with pytest.raises(TimeoutError, match="behind its samples_per_insert"):
        client.sample("ranked", 1, timeout=0.5)


def test_a_writer_carries_on_across_a_restart_without_loss_or_repeat(restart, connect):
    server = restart(max_items=50)
    client = connect(server)
    with client.writer("default") as writer:
        for number in range(100):
            writer.put(numbered(number))
        assert server.stop() == 0
        restart(listen=server.address, max_items=100)
    assert ids(client.sample("default", 100)) == [*range(100)]
    assert client.stats()["default"].accepted == 100


def test_a_crash_goes_back_to_the_last_periodic_snapshot(restart, connect, saved):
    server = restart(snapshot_seconds=0.1)
    write(connect(server), range(5))
    seen = set()
    wait_until(lambda: seen.update(saved()) or len(seen) > 5)
    server.destroy()
    assert len(saved()) <= 3
    assert ids(connect(restart()).sample("default", 5)) == [*range(5)]


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b[:99] + b"?" + b[100:], lambda b: b""]
)
def test_a_damaged_snapshot_is_named_and_the_last_good_one_used(restart, connect, saved, damage):
    for numbers in ([0], [1]):
        server = restart()
        write(connect(server), numbers)
        server.stop()
    newest = saved()[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    server = restart()
    assert f"{newest.name} is damaged" in server.output
    assert connect(server).stats()["default"].queued == 1


@pytest.mark.slow
def test_a_snapshot_is_never_thrown_away_to_get_started(restart, connect, headrace, saved):
    def refusal(*flags):
        server = headrace("replay", "--listen=127.0.0.1:0", "--snapshot-dir=saved", *flags)
        assert server.wait() != 0
        return server.output

    server = restart()
    write(connect(server), range(10), noise=25_000)
    assert "another server uses it" in refusal()
    server.stop()
    (path,) = saved()
    whole = path.read_bytes()
    assert "only 4 fit. Raise its max_bytes" in refusal("--max-bytes=500kB")
    assert "'default', which is not configured" in refusal("--set=replay.tables.other={}")
    newer = whole[:8] + struct.pack("<I", 2) + whole[12:-4]
    path.write_bytes(newer + struct.pack("<I", zlib.crc32(newer)))
    assert "has format 2" in refusal()
    path.write_bytes(whole[:-1])
    assert "Every snapshot in saved is damaged" in refusal()
    assert saved() == [path]

    path.write_bytes(whole)
    client = connect(restart("--max-bytes=500kB", "--on-full=drop-oldest"))
    table = client.stats()["default"]
    assert (table.dropped, is_balanced(table)) == ({"evicted": 6}, True)
    assert ids(client.sample("default", 4)) == [6, 7, 8, 9]


def test_items_that_leave_while_a_snapshot_is_written_are_freed_and_accounted_for(tmp_path):
    config = ReplayConfig(max_items=6, on_full="drop-oldest")
    state, restored = State(config), State(config)
    table = state.exchanges["default"].table
    items = fill(table, [1.0] * 6, size=1000)
    pieces = snapshots.dump(state)
    data = next(pieces)
    table.note_sent(drawn := table.draw().item)
    table.acknowledge(drawn)
    fill(table, [1.0] * 3)
    assert [bool(item.chunks) for item in items] == [False] * 3 + [True] * 3
    data += b"".join(pieces)
    (tmp_path / "file").write_bytes(data)
    snapshots.load(tmp_path / "file", restored)
    after = restored.stats(by_producer=False).tables["default"]
    assert (after.accepted, after.delivered, after.queued) == (6, 1, 3)
    assert dict(after.dropped) == {"evicted": 2}


def test_a_snapshot_of_format_1_opens_whole(restart, connect, tmp_path):
    shutil.copytree(ROOT / "tests/formats/snapshot-1", tmp_path / "saved")
    client = connect(restart(sampler="lifo"))
    table = client.stats()["default"]
    assert (table.accepted, table.delivered, table.producers["first"].accepted) == (4, 1, 4)
    batch = client.sample("default", 3)
    assert (ids(batch), batch.priorities.tolist()) == ([3, 2, 1], [3.5, 2.5, 1.5])
    assert batch.data["frames"].shape == (3, 4, 1000)
    assert (batch.data["frames"][0] == 3).all()
    assert client.weights().data == b"weights"
