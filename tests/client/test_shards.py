import socket
import threading

import pytest
from support import free_port, ids, numbered, wait_until, write

from headrace.client import RefusedError, shards


def test_writers_spread_and_readers_draw_from_every_shard(serve, connect):
    servers = [serve(), serve()]
    client = connect(*servers)
    write(client, range(400))
    assert all(connect(server).stats()["default"].accepted > 50 for server in servers)
    first = ids(client.sample("default", 20))
    assert all(connect(server).stats()["default"].delivered for server in servers)
    assert sorted(first + ids(client.sample("default", 380))) == [*range(400)]
    table = client.stats()["default"]
    assert (table.shards, table.accepted, table.delivered) == (2, 400, 400)
    assert len({client.draw_ticket() for _ in range(10)}) == 10


def test_clients_go_on_without_a_shard_and_use_it_again_when_it_returns(serve, connect):
    lasting, dying = serve(), serve()
    client = connect(lasting, dying)
    client.publish_weights(b"first", 1)
    with client.writer("default") as writer, client.batches("default", 10) as batches:

        def exchange(start):
            for number in range(start, start + 10):
                writer.put(numbered(number))
            writer.flush()
            assert sorted(ids(batches.next())) == [*range(start, start + 10)]

        exchange(0)
        dying.destroy()
        exchange(10)
        client.publish_weights(b"second", 2)
        assert [connect(lasting, dying).weights().data for _ in range(4)] == [b"second"] * 4
        assert client.stats()["default"].shards == 1

        returned = connect(serve(listen=dying.address))
        assert returned.weights().data == b"second"
        starts = iter(range(20, 10**6, 10))
        wait_until(lambda: exchange(next(starts)) or returned.stats()["default"].delivered)


def test_a_frozen_shard_does_not_use_up_a_calls_time(serve, connect):
    lasting, frozen = serve(), serve()
    client = connect(lasting, frozen, timeout=100)
    client.stats()
    frozen.process.suspend()
    client.publish_weights(b"weights", 1)
    assert [connect(lasting, frozen).weights(timeout=5).data for _ in range(2)] == [b"weights"] * 2
    assert write(client, range(8)).accepted == 8
    assert ids(client.sample("default", 8)) == [*range(8)]
    assert client.stats()["default"].shards == 1


def test_a_shard_that_freezes_midway_holds_up_neither_writer_nor_reader(serve, connect):
    """Keepalive would take 10 s or more, and the failover of what is in doubt 5 s."""
    lasting, frozen = serve(), serve()
    client = connect(lasting, frozen)
    with client.writer("default") as writer, client.batches("default", 10) as batches:
        for number in range(40):
            writer.put(numbered(number))
        writer.flush()
        assert sorted(n for _ in range(4) for n in ids(batches.next())) == [*range(40)]
        frozen.process.suspend()
        for number in range(40, 60):
            writer.put(numbered(number))
        assert sorted(n for _ in range(2) for n in ids(batches.next(timeout=4))) == [*range(40, 60)]


@pytest.mark.parametrize(("over_all_shards", "held"), [(False, 36), (True, 12)])
def test_a_bound_over_all_shards_keeps_lag_from_growing_with_them(
    serve, connect, over_all_shards, held
):
    client = connect(serve(), serve(), serve())
    options = {"prefetch": 0, "max_steps": 48, "over_all_shards": over_all_shards}
    writer = client.writer("default")
    with client.batches("default", 12, **options) as batches:
        with pytest.raises(TimeoutError):
            batches.next(timeout=0.5)
        wait_until(lambda: client.stats()["default"].max_steps == 3 * 48)
        for number in range(200):
            writer.put(numbered(number))
        for _ in range(5):
            batches.next()
        batches.acknowledge()
        wait_until(lambda: writer.stats().waiting_for and writer.stats().accepted >= 60 + held)
        assert writer.stats().accepted < 60 + held + 12


def test_a_new_watcher_gets_the_newest_weights_though_a_shard_is_behind(serve, connect):
    servers = [serve(), serve()]
    for version, server in zip((1, 9), servers, strict=True):
        connect(server).publish_weights(b"", version)
    assert {connect(*servers).weights().version for _ in range(8)} == {9}


def test_priorities_reach_the_shard_that_holds_the_key(serve, connect):
    servers = [serve(sampler="prioritized") for _ in range(2)]
    for start, server in zip((0, 2), servers, strict=True):
        write(connect(server), [start, start + 1])
    client = connect(*servers)
    with client.batches("default", 100, prefetch=0) as batches:
        keys = {}
        while len(keys) < 4:
            batch = batches.next()
            keys |= dict(zip(ids(batch), batch.keys, strict=True))
    assert client.update_priorities("default", [keys[0], keys[3]], [0, 0]) == 2
    assert set(ids(client.sample("default", 100))) <= {1, 2}


def test_what_waits_on_a_full_shard_moves_to_one_with_room(serve, connect):
    client = connect(serve(max_items=2), serve(max_items=100))
    assert write(client, range(40)).accepted == 40
    assert sorted(ids(client.sample("default", 40))) == [*range(40)]


def test_a_batch_larger_than_all_shards_together_is_refused(serve, connect):
    client = connect(serve(max_items=4), serve(max_items=4))
    writer = client.writer("default")
    for number in range(40):
        writer.put(numbered(number))
    with pytest.raises(RefusedError, match="2 shards are full with 8"):
        client.sample("default", 9)
    assert len(client.sample("default", 8)) == 8


def test_readers_that_each_hold_part_of_a_batch_do_not_deadlock(serve, connect):
    servers = [serve(max_items=4), serve(max_items=4)]
    writer, got = connect(*servers).writer("default"), []

    def read():
        got.extend(ids(connect(*servers).sample("default", 8, timeout=60)))

    readers = [threading.Thread(target=read) for _ in range(3)]
    for reader in readers:
        reader.start()
    for number in range(100):
        writer.put(numbered(number))
    for reader in readers:
        reader.join()
    assert len(set(got)) == 24


@pytest.fixture
def hosts(monkeypatch):
    """Returns the list of addresses that the name replay.test resolves to."""
    hosts = ["127.0.0.1"]

    async def look_up(name, port):
        found = hosts if name == "replay.test" else [name]
        return [(socket.AF_INET, 0, 0, "", (host, port)) for host in found]

    monkeypatch.setattr(shards, "_look_up", look_up)
    monkeypatch.setattr(shards, "_RESOLVE_SECONDS", 0.1)
    return hosts


def test_a_wait_for_weights_follows_a_name_to_another_address(serve, connect, hosts):
    """The address changes like this when a shard's pod is replaced."""
    port = free_port()
    old, new = (connect(serve(listen=f"127.0.0.{n}:{port}")) for n in (1, 2))
    old.publish_weights(b"old", 1)
    new.publish_weights(b"new", 2)
    client = connect(f"replay.test:{port}")
    assert client.weights().data == b"old"
    threading.Timer(0.3, hosts.__setitem__, (0, "127.0.0.2")).start()
    assert client.weights(newer_than=1, timeout=20).data == b"new"


def test_a_name_stands_for_all_its_addresses_as_they_change(serve, connect, hosts):
    port = free_port()
    servers = [serve(listen=f"127.0.0.{n}:{port}") for n in (1, 2)]
    client = connect(f"replay.test:{port}")
    with client.writer("default") as writer, client.batches("default", 2) as batches:

        def passes_through(server):
            before = server.stats()["default"].delivered
            for _ in range(3):
                writer.put(numbered(0))
                writer.put(numbered(1))
                batches.next()
            return server.stats()["default"].delivered > before

        first, second = map(connect, servers)
        assert passes_through(first)
        hosts.append("127.0.0.2")
        wait_until(lambda: passes_through(second))
        assert client.stats()["default"].shards == 2
        hosts.remove("127.0.0.1")
        wait_until(lambda: client.stats()["default"].shards == 1)
        assert passes_through(second)
