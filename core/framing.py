"""Serialises messages that carry payload bytes, without passing those bytes through protobuf.

Protobuf would copy them two or three times each way, which was half of the server's work. The
result is ordinary protobuf: `data` is field 1 of these messages, and a message's fields may
simply be laid one after another.
"""

from collections import deque
from typing import TypeVar

from ..proto import replay_pb2 as pb

Message = TypeVar("Message", pb.WriteRequest, pb.Piece, pb.ReadResponse)
Bytes = bytes | memoryview

_DATA_TAG = b"\x0a"


def take_bytes(parts: deque[Bytes], most: int) -> list[Bytes]:
    """Removes up to `most` bytes from the front of `parts`."""
    taken = []
    while parts and most:
        part = parts.popleft()
        if len(part) > most:
            parts.appendleft(memoryview(part)[most:])
            part = memoryview(part)[:most]
        taken.append(part)
        most -= len(part)
    return taken


def pack(message: Message, data: list[Bytes]) -> bytes:
    size = sum(map(len, data))
    prefix = bytearray(_DATA_TAG)
    while size >= 0x80:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return b"".join((prefix, *data, message.SerializeToString()))


def unpack(kind: type[Message], raw: bytes) -> tuple[Message, memoryview]:
    """The message and its data, which the message itself then lacks or repeats."""
    start = end = 0
    if raw.startswith(_DATA_TAG):
        size = 0
        for place, byte in enumerate(raw[1:6]):
            size |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                if place + 2 + size <= len(raw):
                    start = place + 2
                    end = place + 2 + size
                break
    message = kind.FromString(raw[end:])
    return message, memoryview(message.data) if message.HasField("data") else memoryview(raw)[
        start:end
    ]
