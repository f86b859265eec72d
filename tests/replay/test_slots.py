"""A table's shared memory: its bound, which payloads may use it, and writers that were paused."""

import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tables import make_table

from headrace.client.write_link import SlotWriter
from headrace.core.shared_memory import (
    NO_SLOT,
    PLACEHOLDER,
    SMALLEST_SHARED,
    SharedMemory,
    footprint,
)
from headrace.proto import replay_pb2 as pb
from headrace.replay.ledger import Item, WriterAccount

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs memfd")


def granted(table, size):
    item = Item(WriterAccount(table.ledger.producer("p")), size, 1, 0, 1.0)
    table.reserve(item)
    table.slots.assign(item)
    return item


@given(st.lists(st.integers(SMALLEST_SHARED, 700_000) | st.none(), min_size=10, max_size=40))
def test_payloads_of_any_sizes_stay_intact_and_their_pages_within_the_bound(moves):
    """Each move is a size to write, or None to read."""
    table, held = make_table(max_shared_bytes=2_000_000), {}
    memory = table.slots.memory
    for number, size in enumerate(moves):
        if size and (item := granted(table, size)).slot != NO_SLOT:
            held[item] = bytes([number + 1]) * size
            memory.write(item.slot, held[item])
            table.commit(item)
        elif size:
            assert sum(map(footprint, [*map(len, held.values()), size])) > 2_000_000
            table.cancel(item)
        elif held:
            item = table.draw().item
            slot = item.slot
            assert memory.holds(slot, item.key)
            assert bytes(item.chunks[0]) == held.pop(item)
            table.note_sent(item)
            table.acknowledge(item)
            assert not memory.holds(slot, item.key)
        assert memory.resident_bytes() <= 2_000_000


def test_the_slots_of_a_writer_that_timed_out_are_not_used_until_it_is_back():
    table, slots = make_table(max_shared_bytes=4 * SMALLEST_SHARED), []
    while table.slots.sharing_info(max_steps=1):
        item = granted(table, SMALLEST_SHARED)
        slots.append(item.slot)
        table.cancel(item, "paused")
    assert sorted(slots) == list(range(8))
    table.slots.reclaim_from("another")
    assert granted(table, SMALLEST_SHARED).slot == NO_SLOT
    table.slots.reclaim_from("paused")
    assert granted(table, SMALLEST_SHARED).slot != NO_SLOT


def test_a_writer_that_wakes_up_writes_no_slot_that_was_taken_back():
    table, writer = make_table(), SlotWriter()
    items = [granted(table, SMALLEST_SHARED) for _ in range(2)]
    sharing_info = table.slots.sharing_info(max_steps=1)
    writer.handle_response(
        pb.WriteResponse(sharing=sharing_info, slots=[item.slot for item in items])
    )
    assert writer.place(bytes(SMALLEST_SHARED)) == PLACEHOLDER
    for item in items:
        table.cancel(item)
    assert writer.place(bytes(SMALLEST_SHARED)) is None
    assert table.slots.memory.resident_bytes() == 0


def test_what_a_client_writes_after_it_timed_out_is_freed():
    table = make_table()
    late, live = (granted(table, 1_000_000) for _ in range(2))
    memory, slot = table.slots.memory, late.slot
    table.cancel(late)
    for each in (slot, live.slot):
        memory.write(each, b"x" * 1_000_000)
    table.commit(live)
    table.slots.release_stray_pages()
    assert memory.resident_bytes() == footprint(1_000_000)
    assert bytes(live.chunks[0]) == b"x" * 1_000_000


def test_idle_pages_give_way_to_payloads_that_come_in_the_stream():
    table = make_table(max_bytes="4MB")
    for item in [granted(table, 1_000_000) for _ in range(3)]:
        table.slots.memory.write(item.slot, bytes(1_000_000))
        table.commit(item)
        table.note_sent(table.draw().item)
        table.acknowledge(item)
    table.slots.make_room_for(2_500_000)
    assert table.slots.memory.resident_bytes() == footprint(1_000_000)


@pytest.mark.parametrize(
    ("settings", "for_an_item"),
    [
        ({"max_items": 100}, 2_560_000),
        ({"max_items": 100, "max_bytes": "10MB"}, 100_000),
        ({"max_items": 100, "max_bytes": "8GB"}, 2_560_000),
        ({}, None),
        ({"max_items": 100, "max_shared_bytes": None}, None),
        ({"max_items": 100, "on_full": "drop-oldest"}, None),
        ({"max_items": 100, "sampler": "uniform"}, None),
    ],
)
def test_only_a_queue_shares_memory_and_only_for_sizes_that_cost_it_no_items(settings, for_an_item):
    sharing_info = make_table(**settings).slots.sharing_info(max_steps=None)
    assert (sharing_info and sharing_info.bytes_for_an_item) == for_an_item


def test_a_limit_on_addresses_is_not_spent_on_shared_memory(monkeypatch):
    ours = SharedMemory.create(slots=1)
    monkeypatch.setattr("resource.getrlimit", lambda _: (1 << 40, 1 << 40))
    assert make_table().slots.memory is None
    assert SharedMemory.open(ours.address).mapped() is None


def test_an_address_from_another_host_opens_nothing_here(tmp_path):
    ours = SharedMemory.create(slots=1)
    with (tmp_path / "notes").open("w") as file:
        for descriptor in (file.fileno(), ours.address.descriptor, 2**30):
            address = pb.SharedMemory(pid=os.getpid(), descriptor=descriptor, name="other")
            assert SharedMemory.open(address) is None
    assert SharedMemory.open(ours.address)
