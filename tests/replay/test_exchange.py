"""Credit, fairness and time limits in an exchange, with a clock that the test sets."""

import contextlib

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from pydantic import ValidationError
from tables import make_table

from headrace.core.errors import ConfigError, RefusedError
from headrace.proto import replay_pb2 as pb
from headrace.replay.config import ReplayConfig
from headrace.replay.exchange import Exchange


def make_exchange(**settings):
    return Exchange(make_table(**settings), ReplayConfig())


class Writer:
    def __init__(self, exchange, name, producer=None):
        signature = [pb.Field(name="x", dtype="uint8")]
        opening = pb.WriteOpen(writer_id=name, producer=producer or name, signature=signature)
        self.exchange, self.sent = exchange, 0
        self.stream = exchange.open_writer(opening, lambda: None)

    def offer(self, count, size=10):
        offers = [pb.Offer(size=size, steps=1)] * count
        self.exchange.handle_write(self.stream, offers, memoryview(b""))

    def send(self):
        while size := self.stream.credit - self.sent:
            self.sent += size
            self.exchange.handle_write(self.stream, [], memoryview(bytes(size)))


class Reader:
    def __init__(self, exchange, batch_size, name="r"):
        self.exchange, self.batch_size, self.got = exchange, batch_size, []
        opening = pb.ReadOpen(reader_id=name, batch_size=batch_size)
        self.stream = exchange.open_reader(opening, lambda: None)

    def take(self):
        """Acknowledges what it has, and asks for a batch more. Returns whether one came."""
        had = len(self.got)
        request = pb.ReadRequest(demand=had + self.batch_size, acknowledged=had)
        self.exchange.handle_read(self.stream, request)
        self.receive()
        return len(self.got) > had

    def receive(self):
        while response := self.exchange.next_response(self.stream):
            self.got += pb.ReadResponse.FromString(response).deliveries


@given(st.permutations(range(6)))
def test_pieces_in_any_order_make_the_same_payloads(order):
    exchange, data = make_exchange(), bytes(range(30))
    (writer := Writer(exchange, "w")).offer(3)
    for number in order:
        exchange.handle_piece(writer.stream, 5 * number, memoryview(data)[5 * number :][:5])
    items = exchange.table.items.values()
    assert [b"".join(item.chunks) for item in items] == [data[:10], data[10:20], data[20:]]


@pytest.mark.parametrize("pieces", [[(8, 5)], [(5, 2), (5, 2)], [(0, 4), (2, 2)], [(0, 11)]])
def test_a_piece_beyond_its_credit_or_sent_twice_ends_the_stream_and_frees_its_room(pieces):
    exchange = make_exchange()
    (writer := Writer(exchange, "w")).offer(1)
    *good, (offset, size) = pieces
    for start, length in good:
        exchange.handle_piece(writer.stream, start, memoryview(bytes(length)))
    with pytest.raises(RefusedError):
        exchange.handle_piece(writer.stream, offset, memoryview(bytes(size)))
    assert writer.stream.end_error
    assert exchange.table.used.bytes == 0


def test_the_window_ends_where_credit_has_no_room_behind_it():
    exchange = make_exchange(max_items=2, on_full="drop-newest")
    (writer := Writer(exchange, "w")).offer(4)
    assert (writer.stream.credit, writer.stream.window_end) == (40, 20)
    with pytest.raises(RefusedError, match="outside the window"):
        exchange.handle_piece(writer.stream, 20, memoryview(bytes(10)))


def test_congestion_is_many_writers_that_are_sending_and_not_many_that_wait():
    for room, is_congested in ((40, True), (4, False)):
        exchange = make_exchange(max_items=room)
        writers = [Writer(exchange, str(number), "one") for number in range(40)]
        for writer in writers:
            writer.offer(1)
        exchange.tick()
        assert exchange.is_congested == is_congested
        for writer in writers:
            writer.send()
        exchange.table.clock.now += 2
        exchange.tick()
        assert not exchange.is_congested


def test_a_backlog_is_more_than_one_message_with_or_without_credit():
    exchange = make_exchange(max_items=4)
    granted, waiting, light = (Writer(exchange, name) for name in "abc")
    granted.offer(3, size=100_000)
    waiting.offer(3, size=100_000)
    light.offer(2, size=100_000)
    exchange.tick()
    assert exchange.backlogged_writers == 2
    granted.send()
    exchange.tick()
    assert exchange.backlogged_writers == 1


def test_blocked_writers_take_turns_however_much_each_offers():
    exchange = make_exchange(max_items=1)
    writers, reader = [Writer(exchange, name) for name in "abc"], Reader(exchange, 1)
    for writer, count in zip(writers, (200, 20, 20), strict=True):
        writer.offer(count)
    while len(reader.got) < 31:
        for writer in writers:
            writer.send()
        reader.take()
    assert [writer.stream.author.accepted for writer in writers] == [11, 10, 10]


def test_a_stream_of_small_items_does_not_starve_a_large_one():
    exchange = make_exchange(max_bytes=20_000)
    small, large, reader = Writer(exchange, "small"), Writer(exchange, "large"), Reader(exchange, 1)
    small.offer(200)
    large.offer(1, size=19_000)
    while 19_000 not in [delivery.size for delivery in reader.got]:
        small.send()
        large.send()
        reader.take()
        assert len(reader.got) <= 25 + 6 + 1  # those queued, one more turn, and the large one


def test_a_writer_hears_at_once_that_a_learners_queue_is_full():
    writer = Writer(make_exchange(max_steps=2), "actor")
    writer.offer(2)
    writer.send()
    assert not writer.stream.waiting_for
    writer.offer(1)
    assert "max_steps = 2" in writer.stream.waiting_for


def test_credit_that_is_never_used_goes_to_the_next_writer():
    exchange = make_exchange(max_items=1)
    idle, busy = Writer(exchange, "idle"), Writer(exchange, "busy")
    idle.offer(1)
    busy.offer(1)
    exchange.tick()
    assert (busy.stream.credit, idle.stream.end_error) == (0, None)
    assert "max_items = 1" in busy.stream.waiting_for
    exchange.table.clock.now += 31
    exchange.tick()
    assert busy.stream.credit == 10
    assert "credit unused" in str(idle.stream.end_error)


def test_a_flood_of_evicting_writers_still_lets_a_table_sized_batch_gather():
    exchange = make_exchange(max_items=16, on_full="drop-oldest")
    writers, reader = [Writer(exchange, str(n)) for n in range(8)], Reader(exchange, 16)
    for _ in range(20):
        for writer in writers:
            writer.offer(5)
        for writer in writers:
            reader.take()
            writer.send()
    assert len(reader.got) >= 32


@given(
    ratio=st.sampled_from([0.25, 1, 3, 8]),
    tolerance=st.integers(1, 12),
    min_size=st.integers(1, 6),
    batch_size=st.integers(1, 10),
    limit=st.sampled_from([None, 1, 8]),
    turns=st.lists(st.booleans(), max_size=60),
)
def test_the_limiter_holds_its_ratio_and_never_stops_both_sides(
    ratio, tolerance, min_size, batch_size, limit, turns
):
    reader = None
    with contextlib.suppress(ValidationError, RefusedError):
        exchange = make_exchange(
            **{"sampler": "uniform", "on_full": "drop-oldest", "max_items": 50},
            **{"samples_per_insert": ratio, "ratio_tolerance": tolerance, "min_size": min_size},
            max_times_sampled=limit,
        )
        writer, reader = Writer(exchange, "w"), Reader(exchange, batch_size)
    assume(reader)
    writer.offer(256)
    for reads in turns:
        reader.take() if reads else writer.send()
        reader.receive()
        owed = (writer.stream.author.accepted - min_size) * ratio - len(reader.got)
        assert not reader.got or owed >= -tolerance
        assert limit or owed <= tolerance
    before = (writer.stream.author.accepted, len(reader.got))
    for _ in range(2):
        reader.take()
        writer.send()
    assert (writer.stream.author.accepted, len(reader.got)) != before or before[0] == 256


@pytest.mark.parametrize("policy", ["block", "drop-oldest", "drop-newest", "fair-share"])
@pytest.mark.parametrize("bound", [{"max_bytes": 5000}, {"max_steps": 3}])
def test_a_batch_that_the_table_can_never_hold_is_refused_with_the_bound(policy, bound):
    exchange = make_exchange(on_full=policy, **bound)
    writer, reader = Writer(exchange, "w"), Reader(exchange, 8)
    reader.take()
    exchange.tick()
    assert reader.stream.end_error is None
    writer.offer(20)
    writer.send()
    exchange.tick()
    assert "A batch of 8 can never be drawn" in str(reader.stream.end_error)
    assert next(iter(bound)) in str(reader.stream.end_error)


@pytest.mark.parametrize("policy", ["drop-oldest", "drop-newest"])
def test_one_large_item_does_not_make_a_batch_of_small_ones_impossible(policy):
    exchange = make_exchange(on_full=policy, max_bytes=20_000)
    writer, reader = Writer(exchange, "w"), Reader(exchange, 8)
    reader.take()
    for count, size in ((3, 10), (1, 18_500), (9, 10)):
        writer.offer(count, size)
        writer.send()
        exchange.tick()
    assert reader.stream.end_error is None
    assert reader.take()


def test_a_batch_is_refused_once_items_have_grown_too_large_for_it():
    exchange = make_exchange(on_full="drop-oldest", max_bytes=100_000)
    writer, reader = Writer(exchange, "w"), Reader(exchange, 8)
    reader.take()
    for count, size in ((1, 10), (20, 20_000), (20, 20_000)):
        writer.offer(count, size)
        writer.send()
        exchange.tick()
    assert "max_bytes" in str(reader.stream.end_error)


def test_a_reader_that_holds_draws_of_every_item_does_not_keep_new_ones_out():
    exchange = make_exchange(sampler="uniform", max_items=5)
    writer, reader = Writer(exchange, "w"), Reader(exchange, 200)
    for _ in range(2):
        writer.offer(5)
        writer.send()
        assert exchange.table.queued.items == 5
        reader.take()
    assert writer.stream.author.dropped == {"evicted": 5}


def test_draws_that_a_frozen_reader_was_never_sent_hold_up_eviction_until_it_times_out():
    exchange = make_exchange(sampler="uniform", max_items=1)
    writer, frozen = Writer(exchange, "w"), Reader(exchange, 4)
    writer.offer(1)
    writer.send()
    exchange.handle_read(frozen.stream, pb.ReadRequest(demand=4))
    writer.offer(1)
    exchange.close_reader(frozen.stream, is_final=False)
    writer.send()
    assert writer.stream.author.accepted == 1
    exchange.table.clock.now += 4
    exchange.tick()
    writer.send()
    assert writer.stream.author.accepted == 2


def test_a_min_size_that_the_budget_cannot_hold_is_refused_at_start():
    with pytest.raises(ConfigError, match="Raise its max_bytes"):
        make_table(max_bytes="1MB", min_size=10_000)


def test_producers_that_left_are_merged_and_too_many_at_once_are_refused():
    exchange = make_exchange(max_producers=2)
    for name in "abcde":
        writer = Writer(exchange, name)
        writer.offer(1)
        writer.send()
        if name in "abc":
            exchange.close_writer(writer.stream, is_final=True)
    with pytest.raises(RefusedError, match="max_producers"):
        Writer(exchange, "f")
    reader = Reader(exchange, 5)
    assert reader.take()
    reader.take()
    accounts = exchange.table.ledger.accounts()
    assert {name: (a.accepted, a.delivered) for name, a in accounts.items()} == {
        "d": (1, 1),
        "e": (1, 1),
        "(former producers)": (3, 3),
    }
