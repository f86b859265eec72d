"""The rules that server and clients share: gRPC options, addresses, tokens, limits, framing."""

import os
import re
from collections import deque
from pathlib import Path
from typing import Any, TypeVar

from ..proto import replay_pb2 as pb
from .errors import ConfigError, RefusedError, format_bytes

MAX_REQUEST_BYTES = 256 * 1024
"""Requests are small because gRPC buffers a whole one for each stream, outside any budget."""
CHUNK_BYTES = MAX_REQUEST_BYTES - 16 * 1024
"""The payload bytes in one request. The rest is room for as many offers as a writer may make."""

_Options = list[tuple[str, int | str]]

# With these, a peer that is frozen or unreachable is noticed within 20 s.
_KEEPALIVE: _Options = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]

SERVER_OPTIONS: _Options = [
    *_KEEPALIVE,
    ("grpc.http2.min_ping_interval_without_data_ms", 2_000),
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # Otherwise gRPC buffers megabytes for each stream that we are not reading.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 64 * 1024),
    ("grpc.experimental.tcp_max_read_buffer_size", 64 * 1024),
    # Otherwise a second server on a taken port starts, and gets half of the clients.
    ("grpc.so_reuseport", 0),
]

CHANNEL_OPTIONS: _Options = [
    *_KEEPALIVE,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.use_local_subchannel_pool", 1),
]

# Keys in the metadata of published weights.
RUN_SPEC = "headrace.run"
FINISHED = "headrace.finished"

FORMER_PRODUCERS = "(former producers)"
"""The ledger counts under this name the producers whose own names it has no room for."""

MAX_PRIORITY = 1e30
"""This is far below the largest float, so that a table's sum of priorities stays finite."""
SILENT_SECONDS = 15.0
"""An actor or rank counts as silent after this long with no heartbeat. They come every 2 s."""

_Message = TypeVar("_Message", pb.WriteRequest, pb.Piece, pb.ReadResponse)
Bytes = bytes | memoryview

_DATA_TAG = b"\x0a"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise ConfigError(f"{address!r} is not an address. Write HOST:PORT, as in 127.0.0.1:50051.")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def read_token_files() -> None:
    """Sets each unset token variable from the file named by `NAME_FILE`, as containers expect."""
    for name in ("HEADRACE_TOKEN", "HEADRACE_ACTOR_TOKEN", "HEADRACE_SIMULATOR_TOKEN"):
        if (path := os.environ.get(f"{name}_FILE")) and not os.environ.get(name):
            try:
                token = Path(path).read_text(errors="replace").strip()
            except OSError as error:
                raise ConfigError(f"Cannot read {name}_FILE, {path}: {error.strerror}.") from None
            check_token(token)
            os.environ[name] = token


def check_token(token: str | None) -> None:
    """Refuses a token that gRPC metadata cannot carry. The message leaves the secret out."""
    if token is not None and not re.fullmatch(r"[!-~]{1,1024}", token):
        raise ConfigError("A token must be printable ASCII, with no spaces or line breaks.")


def check_integer(what: str, value: int, lowest: int, bits: int = 63) -> None:
    if not hasattr(value, "__index__") or not lowest <= value < 1 << bits:
        raise RefusedError(
            f"{what} must be an integer from {lowest} to 2**{bits}-1, not {value!r}."
        )


def check_priority(priority: float) -> None:
    if not 0 <= priority <= MAX_PRIORITY:  # false for NaN too
        raise RefusedError(f"A priority must be between 0 and {MAX_PRIORITY:g}, not {priority}.")


def check_offer(steps: int, policy_version: int, priority: float) -> None:
    check_integer("A trajectory's steps", steps, lowest=1, bits=32)
    check_integer("A policy version", policy_version, lowest=0)
    check_priority(priority)


def check_fits(table: str, limits: pb.WriteLimits, size: int, steps: int) -> None:
    cost = size + limits.item_overhead
    if cost > limits.max_bytes:
        raise RefusedError(
            f"A trajectory of {format_bytes(cost)} ({cost:,} bytes as stored) can never fit table "
            f"{table!r}, which holds {format_bytes(limits.max_bytes)}. Raise the table's max_bytes "
            "(--max-bytes), or write shorter trajectories."
        )
    if 0 < limits.max_steps < steps:
        raise RefusedError(
            f"A trajectory of {steps:,} steps can never fit table {table!r}, which holds "
            f"{limits.max_steps:,}. Raise the table's max_steps, or write shorter trajectories."
        )


def fill_ratio(table: Any) -> float:
    """Returns how full a table is, as the largest used fraction of any bound in its stats."""
    units = ("bytes", "steps", "items")
    bounds = [(getattr(table, f"used_{unit}"), getattr(table, f"max_{unit}")) for unit in units]
    return float(max(used / bound for used, bound in bounds if bound))


def take_bytes(parts: deque[Bytes], limit: int) -> list[Bytes]:
    """Removes and returns up to `limit` bytes from the front of `parts`."""
    taken = []
    while parts and limit:
        part = parts.popleft()
        if len(part) > limit:
            parts.appendleft(memoryview(part)[limit:])
            part = memoryview(part)[:limit]
        taken.append(part)
        limit -= len(part)
    return taken


def pack(message: _Message, data: list[Bytes]) -> bytes:
    """Serialises `message` with `data` as its field 1, copying the data only once.

    Protobuf would copy it two or three times each way, which is half of a server's work. The result
    is ordinary protobuf, since a message's fields may simply be concatenated.
    """
    size = sum(map(len, data))
    prefix = bytearray(_DATA_TAG)
    while size >= 0x80:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return b"".join((prefix, *data, message.SerializeToString()))


def unpack(kind: type[_Message], raw: bytes) -> tuple[_Message, memoryview]:
    """Returns a message and a view of its data. The message's own `data` may be left unset."""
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
    data = memoryview(message.data) if message.HasField("data") else memoryview(raw)[start:end]
    return message, data
