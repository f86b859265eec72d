"""The shortcut around protobuf must agree with protobuf."""

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from headrace.core.protocol import pack, unpack
from headrace.proto import replay_pb2 as pb


@pytest.mark.parametrize("size", [0, 1, 127, 128, 16_383, 16_384, 2_097_152])
def test_packed_bytes_are_the_ordinary_message(size):
    data, rest = b"\x07" * size, pb.WriteRequest(offers=[pb.Offer(size=5)], close=True)
    raw = pack(rest, [data[:50], memoryview(data)[50:]])
    assert pb.WriteRequest.FromString(raw) == pb.WriteRequest(
        data=data, offers=rest.offers, close=True
    )
    assert unpack(pb.WriteRequest, raw) == (rest, data)


@given(
    st.lists(st.sampled_from([b"\x0a", b"\x0a\x02", b"\x20\x01", b"\x80"]) | st.binary(max_size=2))
)
def test_any_bytes_unpack_as_protobuf_would_parse_them(pieces):
    raw = b"".join(pieces)
    try:
        expected = pb.WriteRequest.FromString(raw)
    except DecodeError:
        with pytest.raises(DecodeError):
            unpack(pb.WriteRequest, raw)
    else:
        message, data = unpack(pb.WriteRequest, raw)
        assert (data, message.close) == (expected.data, expected.close)
