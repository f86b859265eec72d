"""What an actor drops while replay takes nothing, and how the ledger counts it."""

import contextlib

import grpc
import numpy as np
from support import ids, is_balanced, numbered, wait_until

from headrace.actor.backlog import Backlog
from headrace.actor.recorders import Trajectory
from headrace.actor.rollout import Experience
from headrace.proto.replay_pb2 import CountUnsentRequest
from headrace.proto.replay_pb2_grpc import ReplayStub

BATCH_OF_4 = "algorithm={batch_steps: 16, minibatch_steps: 16}"


def experience(name, numbers, version=1):
    def fields(number):
        versions = np.full(4, version)
        return numbered(number) | {"policy_version": versions, "run": np.ones(1, np.int64)}

    return Experience([Trajectory("", 0, fields(n), producer=name) for n in numbers], [])


def accounts(client):
    producers = client.stats()["default"].producers
    return {name: (own.accepted, own.dropped.get("unsent", 0)) for name, own in producers.items()}


def test_a_flood_loses_its_own_oldest_and_the_ledger_names_it(serve, connect, remote_job):
    client = connect(serve(max_items=1))
    with contextlib.closing(Backlog(client, remote_job(BATCH_OF_4).spec)) as backlog:
        for number in (0, 1):  # one fills the table, and one waits for room
            backlog.add(experience("robot", [number]))
            wait_until(lambda: not backlog._count)
        backlog.add(experience("robot", [2]))
        backlog.add(experience("flood", range(100, 200)))
        wait_until(lambda: accounts(client) == {"robot": (1, 0), "flood": (97, 97)})
        received = [ids(client.sample("default", 1))[0] for _ in range(6)]
        assert received == [0, 1, 2, 199, 198, 197]
        backlog.add(experience("robot", range(3)))
    assert accounts(client) == {"robot": (6, 2), "flood": (100, 97)}
    assert is_balanced(client.stats()["default"])


def test_simulators_that_finish_together_lose_nothing_to_the_size_of_a_batch(
    serve, connect, remote_job
):
    client = connect(serve())
    burst = [experience(str(number), [number]).trajectories[0] for number in range(12)]
    with contextlib.closing(Backlog(client, remote_job(BATCH_OF_4).spec)) as backlog:
        backlog.add(Experience(burst, []))
        assert ids(client.sample("default", 12)) == [*range(12)]


def test_memory_is_bounded_and_drops_are_counted_across_a_restart(
    serve, connect, remote_job, tmp_path
):
    tables = {"default": {}, "reports": {}}
    server = serve("--snapshot-dir", tmp_path / "snapshots", tables=tables)
    client = connect(server)
    spec = remote_job("algorithm.type=dqn", "env.backlog_bytes=10kB").spec

    def add(numbers):
        for each in (lot := experience("robot", numbers)).trajectories:
            each.fields["reward"] = np.zeros(4)
        backlog.add(lot)

    with contextlib.closing(Backlog(client, spec)) as backlog:
        add(range(5))
        wait_until(lambda: accounts(client) == {"robot": (5, 0)})
        assert server.stop() == 0
        for number in range(5, 500):
            add([number])
            assert backlog._bytes <= 10_000
        serve("--snapshot-dir", tmp_path / "snapshots", listen=server.address, tables=tables)
        wait_until(lambda: accounts(client)["robot"][0] == 500)
    table = client.stats()["default"]
    assert 15 <= table.queued == 500 - table.dropped["unsent"] < 50


def test_on_policy_steps_that_are_stale_or_from_before_a_resume_are_counted_as_unsent(
    serve, connect, remote_job
):
    client = connect(serve())
    spec = remote_job().spec
    with contextlib.closing(Backlog(client, spec)) as backlog:
        resumed = spec.model_copy(update={"first_version": 70})
        backlog.note_weights(resumed, 70)
        backlog.add(experience("robot", [1], version=69))
        wait_until(lambda: not backlog._count)
        backlog.note_weights(resumed, 75)
        backlog.add(experience("robot", [2], version=71))
        backlog.add(experience("robot", [3], version=70))
    assert accounts(client) == {"robot": (3, 2)}
    batch = client.sample("default", 1)
    assert (ids(batch), batch.data["run"].item()) == ([2], 70)


def test_a_count_that_is_sent_twice_is_counted_once(serve, connect):
    server = serve()
    with grpc.insecure_channel(server.address) as channel:
        for number in (1, 1, 2):
            request = CountUnsentRequest(table="default", sender_id="x", number=number)
            request.counts["robot"] = 3
            ReplayStub(channel).CountUnsent(request, timeout=10)
    assert accounts(connect(server)) == {"robot": (6, 6)}
