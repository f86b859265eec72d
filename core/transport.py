"""The gRPC settings on which server and clients must agree."""

from .errors import ConfigError

MAX_REQUEST_BYTES = 256 * 1024
"""gRPC holds a whole message for each stream before we see it, outside any budget."""
CHUNK_BYTES = MAX_REQUEST_BYTES - 16 * 1024
"""Leaves room in a request for a full window of offers."""

Options = list[tuple[str, int | str]]

# A peer that is frozen or cut off is noticed within 20 s.
_KEEPALIVE: Options = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]

SERVER_OPTIONS: Options = [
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

CHANNEL_OPTIONS: Options = [
    *_KEEPALIVE,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.use_local_subchannel_pool", 1),
]


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise ConfigError(f"{address!r} is not an address. Write HOST:PORT, as in 127.0.0.1:50051.")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
