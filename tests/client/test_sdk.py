"""The SDK against one real server."""

import asyncio
import contextlib
import functools
import gc
import re
import sys
import threading
import weakref

import numpy as np
import pytest
from support import HEADRACE, free_port, ids, is_balanced, numbered, wait_until, write

from headrace.client import AsyncClient, Client, HeadraceError, RefusedError
from headrace.client.deadline import run


def test_trajectories_come_out_in_order_and_the_ledger_says_so(serve, connect):
    client = connect(serve())
    frames = np.random.default_rng(0).integers(0, 4, (20, 9, 256, 256), np.uint8)
    with client.writer("default", producer="me") as writer:
        for n, obs in enumerate(frames):
            writer.put({"obs": obs, "reward": np.full(8, n, "f4")}, policy_version=n, timeout=5)
    batch = client.sample("default", 16, timeout=5)
    assert np.array_equal(batch.data["obs"], frames[:16])
    assert batch.data["reward"][:, 0].tolist() == batch.policy_versions.tolist() == [*range(16)]
    assert batch.steps.tolist() == [8] * 16
    table = client.stats()["default"]
    assert (table.accepted, table.delivered, table.queued, table.dropped) == (20, 16, 4, {})
    assert table.queued_steps == 32
    assert 0 < table.queued_bytes == table.used_bytes < frames[16:].nbytes / 2
    assert table.producers["me"].delivered == 16


@pytest.mark.parametrize(
    ("policy", "kept", "reason"),
    [("drop-oldest", [7, 8, 9], "evicted"), ("drop-newest", [0, 1, 2], "full")],
)
def test_a_writer_learns_what_was_dropped_and_why(serve, connect, policy, kept, reason):
    client = connect(serve("--on-full", policy, max_steps=12))
    stats = write(client, range(10))
    assert (stats.accepted, stats.pending, stats.dropped) == (10, 0, {reason: 7})
    assert ids(client.sample("default", 3)) == kept
    assert client.stats()["default"].dropped == {reason: 7}


def test_block_holds_a_writer_back_says_why_and_loses_nothing(serve, connect):
    client = connect(serve(max_items=4))
    writer = client.writer("default", buffer_bytes=1)
    for n in range(5):
        writer.put(numbered(n))
    with pytest.raises(TimeoutError, match=r"is full \(max_items = 4\)") as error:
        writer.put(numbered(5), timeout=1)
    assert isinstance(error.value, HeadraceError)
    assert ids(client.sample("default", 4)) == [0, 1, 2, 3]
    writer.put(numbered(5))
    writer.close()
    assert ids(client.sample("default", 2)) == [4, 5]


def test_an_item_that_can_never_fit_is_refused_before_it_is_sent(serve, connect, proxy):
    line = proxy(serve("--max-bytes", "8MB", max_decoded_bytes="50MB", max_steps=100))
    client = connect(line)
    with client.writer("default") as writer:
        with pytest.raises(RefusedError, match=r"30\.2 MB.*never fit.*8 MB.*max_bytes"):
            writer.put(numbered(0, steps=10, noise=3_020_000))
        with pytest.raises(RefusedError, match=r"60\.4 MB.*50 MB.*max_decoded_bytes"):
            writer.put(numbered(0, 20) | {"noise": np.zeros((20, 3_020_000), "u1")})
        with pytest.raises(RefusedError, match=r"101 steps.*100.*max_steps"):
            writer.put(numbered(0, steps=1, noise=3_020_000), steps=101)
        assert line.request_bytes < 10_000
        writer.put(numbered(1, steps=2, noise=3_020_000))
    assert (writer.stats().accepted, writer.stats().refused) == (1, {"too-large": 3})
    noise = client.sample("default", 1).data["noise"][0]
    assert np.array_equal(noise, numbered(1, steps=2, noise=3_020_000)["noise"])


def test_a_refused_first_trajectory_does_not_fix_the_signature(serve, connect):
    client = connect(serve("--max-bytes", "1MB"))
    with client.writer("default") as writer:
        with pytest.raises(RefusedError, match="never fit"):
            writer.put(numbered(0, noise=400_000))
        writer.put(numbered(1, noise=100_000))
    assert ids(client.sample("default", 1, timeout=0)) == [1]


def test_limits_that_shrink_cost_only_what_no_longer_fits_and_say_so(serve, connect):
    server = serve(max_items=1)
    writer = connect(server).writer("default")
    writer.put(numbered(0))
    writer.flush()
    for number, steps in ((1, 4), (2, 400), (3, 4)):
        writer.put(numbered(number, steps))
    server.destroy()
    client = connect(serve(listen=server.address, max_steps=100))
    with pytest.raises(RefusedError, match="400 steps"):
        writer.close()
    assert ids(client.sample("default", 2)) == [1, 3]


def test_what_is_left_open_is_flushed_or_given_back(serve, connect):
    server = serve()
    with Client(server.address) as forgetful:
        writer = forgetful.writer("default")
        for number in range(200):
            writer.put(numbered(number))
    client = connect(server)
    next(client.batches("default", 4))
    wait_until(lambda: client.stats()["default"].queued == 200)


def test_arguments_of_the_wrong_type_are_named(connect):
    client = connect(f"127.0.0.1:{free_port()}")
    for call, named in (
        (lambda: client.publish_weights(b"", 1, metadata={"a": 1}), "metadata"),
        (lambda: client.writer("t").put(numbered(0), policy_version=1.0), "policy version"),
        (lambda: client.writer("t").put([1, 2]), "dict of arrays"),
        (lambda: client.sample("t", 2.0), "batch_size"),
        (lambda: client.stats(timeout=-1), "timeout"),
    ):
        with pytest.raises(RefusedError, match=named):
            call()


def test_mistakes_are_refused_by_name_and_cost_nothing_else(serve, connect):
    client = connect(serve(max_items=4))
    with client.writer("default") as writer:
        writer.put({"a": np.zeros(2), "b": np.ones(2)})
        with pytest.raises(RefusedError, match=r"'b' is float32\[time\] here but float64\[time\]"):
            writer.put({"a": np.zeros(2), "b": np.ones(2, "f4")})
        with pytest.raises(RefusedError, match="priority"):
            writer.put({"a": np.zeros(2), "b": np.ones(2)}, priority=float("nan"))
        writer.put({"b": np.ones(2), "a": np.zeros(2)})
    with pytest.raises(RefusedError, match="'a' is absent here"):
        write(client, [0])
    with pytest.raises(RefusedError, match=r"no table 'defualt'. Did you mean 'default'"):
        client.sample("defualt", 1)
    with pytest.raises(RefusedError, match=r"A batch of 5 can never.*max_items = 4"):
        client.sample("default", 5)
    with pytest.raises(HeadraceError, match="closed"):
        writer.put({"a": np.zeros(2), "b": np.ones(2)})
    assert client.sample("default", 2).data["b"].tolist() == [[1, 1], [1, 1]]
    assert client.stats()["default"].refused == {"signature": 1}


def test_a_read_that_times_out_says_why_and_takes_nothing(serve, connect):
    client = connect(serve())
    write(client, range(3))
    with pytest.raises(TimeoutError, match=r"batch of 4.*has 3 queued and 0 writers"):
        client.sample("default", 4, timeout=0.5)
    write(client, [3])
    batch = client.sample("default", 4)
    assert (ids(batch), batch.redelivered.any()) == ([0, 1, 2, 3], False)


def test_prefetched_batches_go_back_and_so_does_one_that_raised(serve, connect):
    client = connect(serve())
    write(client, range(10))
    with client.batches("default", 2, prefetch=3) as batches:
        assert ids(next(batches)) == [0, 1]
        wait_until(lambda: client.stats()["default"].out_with_readers == 8)
    with pytest.raises(ZeroDivisionError), client.batches("default", 2) as batches:
        1 / (ids(next(batches))[0] - 2)
    assert ids(client.sample("default", 8)) == [*range(2, 10)]


@pytest.mark.parametrize("ending", ["a pause", "acknowledge", "a wait", "an error"])
def test_what_a_quick_reader_held_back_reaches_the_server(serve, connect, monkeypatch, ending):
    monkeypatch.setattr("headrace.client.batches._QUICK_SECONDS", 600)
    if ending != "a pause":
        monkeypatch.setattr("headrace.client.read_link._LINGER_SECONDS", 600)
    client = connect(serve())
    write(client, range(3))
    with contextlib.suppress(ZeroDivisionError), client.batches("default", 1) as batches:
        assert [ids(next(batches)) for _ in range(3)] == [[0], [1], [2]]
        if ending != "a pause":
            assert client.stats()["default"].delivered == 0
        if ending == "an error":
            raise ZeroDivisionError
        if ending == "acknowledge":
            batches.acknowledge()
        if ending == "a wait":
            with pytest.raises(TimeoutError):
                batches.next(timeout=0)
        wait_until(lambda: client.stats()["default"].delivered == 2 + (ending != "a pause"), 5)
    assert client.stats()["default"].delivered == 2 + (ending != "an error")


def test_a_lag_limit_that_starves_the_reader_is_named_as_the_cause(serve, connect):
    server = serve(max_policy_lag=1)
    client = connect(server)
    client.publish_weights(b"", 5)
    assert write(client, range(6)).dropped == {"lag": 6}
    with pytest.raises(TimeoutError, match=r"dropped 6 trajectories.*max_policy_lag = 1"):
        client.sample("default", 2, timeout=0.5)
    assert server.output.count("A reader is starving") == 1


def test_several_tables_from_a_file_keep_their_own_rules(serve, connect, tmp_path):
    (tmp_path / "replay.yaml").write_text(
        """
        replay:
          tables:
            recent: {sampler: lifo, max_age_seconds: 1}
            prioritized: {sampler: prioritized, priority_exponent: 0.5, max_bytes: 1MiB}
        """
    )
    client = connect(serve("replay.yaml"))
    write(client, range(3), "recent")
    assert ids(client.sample("recent", 2)) == [2, 1]
    write(client, range(3), "prioritized")
    batch = client.sample("prioritized", 200)
    keys = dict(zip(ids(batch), batch.keys, strict=True))
    assert (
        client.update_priorities("prioritized", [keys[0], keys[1], keys[2], 7], [0, 1, 9, 5]) == 3
    )
    batch = client.sample("prioritized", 200)
    assert dict(zip(ids(batch), batch.probabilities, strict=True)) == {1: 0.25, 2: 0.75}
    assert set(batch.table_sizes) == {3}
    wait_until(lambda: client.stats()["recent"].dropped == {"age": 1})
    table = client.stats()["prioritized"]
    assert (table.sampled, table.queued, table.max_bytes) == (400, 3, 2**20)


def test_the_step_writer_cuts_at_its_length_and_at_an_episodes_end(serve, connect):
    client, reused = connect(serve()), np.zeros(2)
    with client.writer("default") as writer, writer.step_writer(3) as steps:
        for n in range(1, 8):
            reused[:] = n
            steps.append({"obs": reused, "id": n}, last=n == 5, policy_version=n)
        with pytest.raises(RefusedError, match="'obs' is absent"):
            steps.append({"id": 8})
    batch = client.sample("default", 3)
    assert batch.data["obs"][:, :, 0].tolist() == [[1, 2, 3], [4, 5, 0], [6, 7, 0]]
    assert (batch.steps.tolist(), batch.policy_versions.tolist()) == ([3, 2, 2], [1, 4, 6])


def test_the_async_client_does_the_same(serve):
    async def scenario(address):
        async with AsyncClient(address, timeout=20) as client:

            async def produce():
                async with client.writer("default") as writer, writer.step_writer(2) as steps:
                    for n in range(40):
                        await steps.append({"id": n // 2, "pixels": np.zeros(200_000, "u1")})

            producer, seen = asyncio.create_task(produce()), []
            async with client.batches("default", 4) as batches:
                async for batch in batches:
                    seen += ids(batch)
                    if len(seen) == 20:
                        break
            await producer
            return seen, (await client.stats())["default"].delivered

    # gRPC wants one event loop in a process, and other tests have started this one.
    assert run(scenario(serve(max_items=4).address)) == ([*range(20)], 20)


def test_threads_may_share_a_writer(serve, connect):
    client = connect(serve())
    with client.writer("default", buffer_bytes=2000) as writer:
        threads = [
            threading.Thread(target=lambda k=k: [writer.put(numbered(k + n)) for n in range(500)])
            for k in range(0, 2000, 500)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(ids(client.sample("default", 2000))) == [*range(2000)]


def test_every_call_times_out_against_a_frozen_server_and_works_after(serve, connect):
    server = serve()
    client = connect(server)
    writer, batches = client.writer("default", buffer_bytes=1), client.batches("default", 1)
    writer.put(numbered(0))
    assert ids(batches.next()) == [0]
    server.process.suspend()
    writer.put(numbered(1))
    calls = [
        lambda **limit: writer.put(numbered(2), **limit),
        lambda **limit: client.writer("default").put(numbered(2), **limit),
        lambda **limit: client.sample("default", 1, **limit),
        lambda **limit: client.update_priorities("default", [1], [1.0], **limit),
        lambda **limit: client.publish_weights(bytes(5_000_000), 1, **limit),
        *(writer.flush, batches.next, client.weights, client.stats, client.draw_ticket),
        client.weights_version,
    ]
    for call in calls:
        with pytest.raises(TimeoutError, match=r"Waited 0\.1 s for \w+"):
            call(timeout=0.1)
    server.process.resume()
    writer.close()
    assert ids(batches.next()) == [1]
    assert is_balanced(client.stats()["default"])


def test_a_server_that_is_not_there_is_named_and_one_that_comes_late_is_used(serve, connect):
    address = f"127.0.0.1:{free_port()}"
    client = connect(address)
    for call in (client.stats, client.weights, lambda **t: client.sample("default", 1, **t)):
        with pytest.raises(TimeoutError, match=re.escape(f"cannot reach {address}")):
            call(timeout=0.5)
    late = threading.Thread(target=serve, kwargs={"listen": address})
    late.start()
    assert write(client, range(3)).accepted == 3
    late.join()


def test_closing_a_client_ends_the_calls_that_wait_on_it(serve):
    client, errors = Client(serve().address), []

    def wait(call):
        with pytest.raises(HeadraceError, match="closed") as error:
            call()
        errors.append(error)

    calls = [client.weights, lambda: client.sample("default", 1)]
    threads = [threading.Thread(target=wait, args=[call]) for call in calls]
    for thread in threads:
        thread.start()
    client.stats()
    client.close()
    for thread in threads:
        thread.join(10)
    wait(client.stats)
    assert len(errors) == 3


def test_a_taken_port_is_an_error_and_not_a_second_server(serve, headrace):
    second = headrace("replay", "--listen", serve().address)
    assert second.wait() == 2
    assert second.output.count("\n") == 1
    assert "--listen" in second.output


def test_a_proxy_variable_is_ignored_and_a_script_exits_quietly(serve, launch):
    script = f"from headrace.client import Client; print(*Client({serve().address!r}).stats())"
    program = launch(sys.executable, "-c", script, http_proxy=f"http://127.0.0.1:{free_port()}")
    assert (program.wait(), program.output) == (0, "default\n")


def test_a_low_soft_limit_on_descriptors_does_not_limit_connections(launch, connect):
    command = [*HEADRACE, "replay", "--listen=127.0.0.1:0"]
    server = launch("sh", "-c", 'ulimit -Sn 40 && exec "$@"', "sh", *command)
    server.expect("Listening on")
    address = re.search(r"Listening on (\S+)", server.output)[1]
    assert [connect(address).weights_version() for _ in range(50)] == [0] * 50


@pytest.mark.parametrize("call", ["next", "sample", "flush", "weights", "stats"])
def test_a_call_that_timed_out_does_not_keep_its_callers_data_alive(serve, connect, cleanup, call):
    client = connect(f"127.0.0.1:{free_port()}" if call == "stats" else serve(max_items=1))
    writer = client.writer("default")
    if call == "flush":
        writer.put(numbered(0))
        writer.put(numbered(1))
    wait = {
        "next": client.batches("default", 1).next,
        "sample": functools.partial(client.sample, "default", 1),
        "flush": writer.flush,
        "weights": client.weights,
        "stats": client.stats,
    }[call]

    def caller():
        data = np.zeros(8)
        with contextlib.suppress(TimeoutError):
            wait(timeout=0.05)
            pytest.fail("nothing should have come")
        return weakref.ref(data)

    # Large arrays do not hasten a collection, so a cycle could hold gigabytes until one comes.
    gc.disable()
    cleanup.callback(gc.enable)
    held = caller()
    wait_until(lambda: held() is None, 5)


@pytest.mark.parametrize("turns", range(6))
def test_closing_a_client_at_any_turn_of_a_call_gives_its_own_error(turns, caplog):
    async def main():
        client = AsyncClient(f"127.0.0.1:{free_port()}")
        with pytest.raises(TimeoutError):
            await client.stats(timeout=0.05)
        writer, batches = client.writer("default"), client.batches("default", 1)
        calls = (
            *(client.stats(), client.weights(), client.publish_weights(b"w", 1)),
            *(batches.next(), writer.flush(), client.draw_ticket()),
        )
        tasks = [asyncio.create_task(call) for call in calls]
        for _ in range(turns):
            await asyncio.sleep(0)
        await client.close()
        assert not (await asyncio.wait(tasks, timeout=5))[1]
        return [task.exception() for task in tasks]

    errors = filter(None, run(main()))
    assert {(type(error), str(error)) for error in errors} == {
        (HeadraceError, "The client is closed.")
    }
    assert "never retrieved" not in caplog.text
