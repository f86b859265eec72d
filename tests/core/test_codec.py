import contextlib
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from headrace.core.codec import Codec, CorruptPayloadError, as_bytes, signature_of
from headrace.core.errors import CorruptError, RefusedError
from headrace.core.signature import DTYPES

LIMIT = 1_000_000
SAMPLE = {"frames": np.arange(6000, dtype=np.uint8).reshape(3, 2000), "reward": np.ones(3)}
CODEC = Codec(signature_of(SAMPLE))
BODY = CODEC.encode(CODEC.arrays(SAMPLE))[4:]


def round_trip(*trajectories):
    codec = Codec(signature_of(trajectories[0]))
    return codec.decode([codec.parse(codec.encode(codec.arrays(t)), LIMIT) for t in trajectories])


def sealed(body):
    """Adds a correct checksum, so that the parser has to find the damage by itself."""
    return struct.pack("<I", zlib.crc32(body)) + body


arrays = hnp.arrays(
    st.sampled_from(DTYPES),
    st.tuples(st.integers(0, 5), st.integers(1, 3), st.sampled_from([1, 700])).map(tuple),
)


@given(st.dictionaries(st.text("abcé", min_size=1, max_size=3), arrays, min_size=1, max_size=3))
def test_arrays_come_back_bit_for_bit(trajectory):
    data, _ = round_trip(trajectory)
    for name, array in trajectory.items():
        assert (data[name].dtype, data[name].shape) == (array.dtype, (1, *array.shape))
        assert data[name].tobytes() == array.tobytes()


@given(st.dictionaries(st.sampled_from("abc"), arrays, min_size=1), st.integers(0, 10**6))
def test_payloads_of_one_shape_decode_at_once_as_they_do_one_by_one(first, position):
    first = {name: values[..., :2] for name, values in first.items()}
    trajectories = [first, {name: values[::-1] for name, values in first.items()}, first]
    codec = Codec(signature_of(first))
    payloads = [codec.encode(codec.arrays(each)) for each in trajectories]
    found = codec.decode_uniform(payloads, LIMIT)
    for ours, theirs in zip(found, round_trip(*trajectories), strict=True):
        for name, values in theirs.items():
            assert (ours[name].dtype, ours[name].shape) == (values.dtype, values.shape)
            assert ours[name].tobytes() == values.tobytes()
            assert ours[name].flags.writeable
    damaged = bytearray(payloads[2])
    damaged[position % len(damaged)] ^= 1
    assert codec.decode_uniform([*payloads, bytes(damaged)], LIMIT) is None


def test_payloads_of_one_size_with_other_lengths_are_not_taken_for_uniform():
    trajectories = {"a": [1], "b": [2, 3]}, {"a": [1, 2], "b": [3]}
    codec = Codec(signature_of(trajectories[0]))
    assert (
        codec.decode_uniform([codec.encode(codec.arrays(t)) for t in trajectories], LIMIT) is None
    )


def test_a_field_goes_raw_while_it_does_not_compress():
    noise = np.random.default_rng(0).integers(0, 256, (3, 2000), np.uint8)
    codec = Codec(signature_of({"x": noise}))
    payloads = [codec.encode([values]) for values in (noise, *[noise * 0] * 17)]
    members = [codec.parse(payload, LIMIT) for payload in payloads]
    assert [member[0].encoding for member in members] == [0] * 16 + [1] * 2
    assert (codec.decode(members)[0]["x"].sum(0) == noise).all()


def test_fields_match_by_name_and_short_trajectories_are_padded():
    data, lengths = round_trip({"a": [1, 2], "b": [3, 4]}, {"b": [5], "a": [6]})
    assert {name: array.tolist() for name, array in data.items()} == {
        "a": [[1, 2], [6, 0]],
        "b": [[3, 4], [5, 0]],
    }
    assert lengths["a"].tolist() == [2, 1]


def test_strided_and_big_endian_arrays_keep_their_values():
    values = np.arange(4000, dtype=">i4").reshape(40, 100).T[::2]
    assert np.array_equal(round_trip({"x": values})[0]["x"][0], values)


@pytest.mark.parametrize(
    ("trajectory", "said"),
    [
        ({}, "1 to 256 fields"),
        ({str(n): [1] for n in range(257)}, "1 to 256 fields"),
        ({"x": 1.0}, "'x' is not an array with time"),
        ({"x": [[1], [1, 2]]}, "'x' is not an array"),
        ({"x": np.zeros(1, [("a", "f4")])}, "'x' has type void"),
        ({"x": np.ma.array([1, 2], mask=[0, 1])}, "'x' has masked entries"),
        ({"x": [object()]}, "'x' has type object"),
        ({1: [1]}, "must be a string"),
    ],
)
def test_what_is_not_a_trajectory_is_refused(trajectory, said):
    with pytest.raises(RefusedError, match=said):
        signature_of(trajectory)


@given(st.integers(0, len(BODY) + 3), st.integers(1, 255))
def test_any_changed_byte_is_noticed(position, change):
    payload = bytearray(sealed(BODY))
    payload[position] ^= change
    with pytest.raises(CorruptError):
        CODEC.parse(payload, LIMIT)


edits = st.tuples(
    st.integers(0, 40) | st.integers(0, len(BODY)), st.binary(max_size=8), st.booleans()
)


@settings(max_examples=600)
@given(st.lists(edits, min_size=1, max_size=4))
def test_a_fuzzed_payload_is_corrupt_or_decodes_within_the_limit(changes):
    body = bytearray(BODY)
    for position, new, same_length in changes:
        body[position : position + (len(new) if same_length else 3)] = new
    with contextlib.suppress(CorruptError):
        data, _ = CODEC.decode([CODEC.parse(sealed(bytes(body)), LIMIT)])
        assert sum(array.nbytes for array in data.values()) <= LIMIT
        assert data["frames"].shape[2:] == (2000,)


def test_a_wrong_length_is_blamed_on_its_payload_and_not_on_the_batch():
    liar = sealed(BODY[:1] + struct.pack("<I", 250_000) + BODY[5:])
    members = [CODEC.parse(payload, 10**9) for payload in (sealed(BODY), liar)]
    with pytest.raises(CorruptPayloadError) as error:
        CODEC.decode(members[:1] * 30_000 + members[1:])
    assert error.value.position == 30_000


@pytest.mark.parametrize("stated_rows", [1, 100_000])
def test_a_decompression_bomb_allocates_nothing(stated_rows):
    bomb = zstandard.compress(bytes(200_000_000), 1)
    payload = sealed(struct.pack("<BIBQIBQ", 1, stated_rows, 1, len(bomb), 0, 0, 0) + bomb)
    tracemalloc.start()
    try:
        with pytest.raises(CorruptError):
            CODEC.decode([CODEC.parse(payload, LIMIT)])
        assert tracemalloc.get_traced_memory()[1] < LIMIT
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "values",
    [
        np.zeros((3, 0)),
        np.zeros((0, 2)),
        np.arange(3000) * 1j,
        np.arange(3000).astype("datetime64[ms]"),
        np.array(["left", "größer"] * 500),
        np.array([b"ab", b"c"]),
        np.arange(6000, dtype=">f4")[::2],
    ],
)
def test_every_array_that_has_a_meaning_as_bytes_is_carried(values):
    assert np.array_equal(round_trip({"x": values})[0]["x"][0], values)


@pytest.mark.parametrize("value", [5, np.int64(5), "text", None, np.array([[1], None], object)])
def test_weights_that_have_no_meaning_as_bytes_are_refused(value):
    with pytest.raises(RefusedError, match="must be bytes"):
        as_bytes("The weights", value)


def test_a_large_batch_decodes_alike_on_several_threads_and_names_the_corrupt_payload(monkeypatch):
    monkeypatch.setattr("headrace.core.codec._BYTES_PER_THREAD", 1)
    monkeypatch.setattr("headrace.core.codec.usable_cores", lambda: 3)
    trajectories = [{"x": np.full((600 + n, 4), n + 1, np.uint8)} for n in range(7)]
    codec = Codec(signature_of(trajectories[0]))
    members = [codec.parse(codec.encode(codec.arrays(t)), 10**9) for t in trajectories]
    decoded = codec.decode(members)[0]["x"]
    for row, trajectory in zip(decoded, trajectories, strict=True):
        np.testing.assert_array_equal(
            row, np.pad(trajectory["x"], ((0, 606 - len(trajectory["x"])), (0, 0)))
        )
    members[5] = [members[5][0]._replace(rows=3)]
    with pytest.raises(CorruptPayloadError) as caught:
        codec.decode(members)
    assert caught.value.position == 5
