"""Encodes trajectories as payloads and decodes them into batches. See docs/protocol.md."""

import concurrent.futures
import contextlib
import functools
import math
import numbers
import struct
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import zstandard
from numpy.typing import ArrayLike, NDArray
from zlib_ng.zlib_ng import crc32

from .errors import CorruptError, HeadraceError, RefusedError, format_bytes
from .machine import usable_cores
from .signature import Field, Signature, check_match, make_signature

Array = NDArray[Any]
Decoded = tuple[dict[str, Array], dict[str, NDArray[np.int64]]]

BYTES_WORTH_A_THREAD = 256 * 1024
"""Anything smaller is quicker to encode or decode on the event loop than on a thread."""
_BYTES_PER_THREAD = 8_000_000
_MAX_THREADS = 8
_MAX_UNIFORM_BYTES = 16_384
"""`decode_uniform` joins payloads with a copy, which above this size costs more than it saves."""
_VERSION = 1
_RAW = 0
_ZSTD = 1
_CHECKSUM = struct.Struct("<I")
_MIN_BYTES_TO_COMPRESS = 2048
_MAX_COMPRESSED_FRACTION = 7 / 8
"""A field is sent raw unless zstd shrinks it to this fraction, since decompressing takes time."""
_SKIPS_AFTER_POOR_RATIO = 15
_MAX_ZSTD_WINDOW = 1 << 23


class _Zstd(threading.local):
    """Each thread's zstd contexts, which are costly to make and cannot be shared."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_ZSTD_WINDOW)


_zstd = _Zstd()


class Column(NamedTuple):
    """One field of one payload, not yet decoded."""

    rows: int
    encoding: int
    data: memoryview


class CorruptPayloadError(CorruptError):
    """The payload at `position` in a batch failed to decode."""

    def __init__(self, position: int) -> None:
        super().__init__(f"payload {position} of the batch does not decode to its stated size")
        self.position = position


class Codec:
    """The encoder and decoder for trajectories of one signature."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self._layout = [(f.name, np.dtype(f.dtype).newbyteorder("<"), f.shape) for f in signature]
        self._row_bytes = [dtype.itemsize * math.prod(shape) for _, dtype, shape in self._layout]
        self.step_bytes = sum(self._row_bytes)
        self._header = struct.Struct("<B" + "IBQ" * len(signature))
        self._skips_left = [0] * len(signature)
        """The number of arrays of each field to send raw before zstd is tried on it again."""

    def arrays(self, trajectory: Mapping[str, ArrayLike]) -> list[Array]:
        """Returns the trajectory's arrays in the signature's order. Refuses a mismatch."""
        arrays = []
        for name, dtype, shape in self._layout:
            array = trajectory.get(name)
            if type(array) is not np.ndarray or array.dtype != dtype or not array.ndim:
                break
            if array.shape[1:] == shape:
                arrays.append(array)
        if len(arrays) == len(self._layout) == len(trajectory):
            return arrays
        # An empty list has no type or shape of its own.
        trajectory = dict(trajectory) | {
            name: np.empty((0, *shape), dtype)
            for name, dtype, shape in self._layout
            if isinstance(value := trajectory.get(name), list | tuple) and not value
        }
        check_match(self.signature, signature_of(trajectory))
        return [np.asarray(trajectory[name], dtype) for name, dtype, _ in self._layout]

    def encode(self, arrays: Sequence[Array]) -> bytes:
        return b"".join(self._parts(arrays, may_compress=True))

    def encode_raw(self, arrays: Sequence[Array], spare: memoryview | None) -> memoryview:
        """Encodes without compression, into the buffer `spare` if that has the right size."""
        parts = [np.frombuffer(part, np.uint8) for part in self._parts(arrays, may_compress=False)]
        if spare is None or len(spare) != sum(map(len, parts)):
            return np.concatenate(parts).data
        np.concatenate(parts, out=np.asarray(spare))
        return spare

    def _parts(self, arrays: Sequence[Array], may_compress: bool) -> list[bytes | memoryview]:
        header = [_VERSION]
        parts = []
        for index, array in enumerate(arrays):
            data: bytes | memoryview
            if array.nbytes < _MIN_BYTES_TO_COMPRESS:
                encoding, data = _RAW, array.tobytes()
            else:
                raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
                encoding, data = self._maybe_compress(index, raw) if may_compress else (_RAW, raw)
            header += (len(array), encoding, len(data))
            parts.append(data)
        parts.insert(0, self._header.pack(*header))
        checksum = 0
        for part in parts:
            checksum = crc32(part, checksum)
        return [_CHECKSUM.pack(checksum), *parts]

    def _maybe_compress(self, index: int, raw: memoryview) -> tuple[int, bytes | memoryview]:
        if self._skips_left[index] > 0:
            self._skips_left[index] -= 1
        elif len(data := _zstd.compressor.compress(raw)) <= _MAX_COMPRESSED_FRACTION * len(raw):
            return _ZSTD, data
        else:
            self._skips_left[index] = _SKIPS_AFTER_POOR_RATIO
        return _RAW, raw

    def parse(self, payload: bytes | memoryview, max_decoded_bytes: int) -> list[Column]:
        """Checks a payload and locates its fields, without allocating the sizes it states."""
        view = memoryview(payload)
        offset = _CHECKSUM.size + self._header.size
        if len(view) < offset:
            raise CorruptError("the payload is shorter than its header")
        if _CHECKSUM.unpack_from(view)[0] != crc32(view[_CHECKSUM.size :]):
            raise CorruptError("the payload does not match its checksum")
        header = self._header.unpack_from(view, _CHECKSUM.size)
        if header[0] != _VERSION:
            raise CorruptError(f"the payload has unknown version {header[0]}")
        columns = []
        decoded = 0
        for index, row_bytes in enumerate(self._row_bytes):
            rows, encoding, size = header[1 + 3 * index : 4 + 3 * index]
            if encoding != _ZSTD and (encoding != _RAW or size != rows * row_bytes):
                raise CorruptError("a field's size or encoding is wrong")
            columns.append(Column(rows, encoding, view[offset : offset + size]))
            offset += size
            decoded += rows * row_bytes
        if offset != len(view):
            raise CorruptError("the fields' sizes do not add up to the payload's")
        if decoded > max_decoded_bytes:
            raise CorruptError("the payload would decode to more than max_decoded_bytes")
        return columns

    def decode_uniform(
        self, payloads: Sequence[bytes | memoryview], max_decoded_bytes: int
    ) -> Decoded | None:
        """Stacks small, raw, intact payloads with equal headers in one go, or returns None."""
        size = len(payloads[0])
        if size > _MAX_UNIFORM_BYTES or set(map(len, payloads)) != {size}:
            return None
        try:
            columns = self.parse(payloads[0], max_decoded_bytes)
        except CorruptError:
            return None
        if any(column.encoding != _RAW for column in columns):
            return None
        table = np.frombuffer(b"".join(payloads), np.uint8).reshape(len(payloads), size)
        offset = _CHECKSUM.size + self._header.size
        headers = table[:, _CHECKSUM.size : offset]
        checksums = [crc32(payload[_CHECKSUM.size :]) for payload in payloads]
        stated = table[:, : _CHECKSUM.size].tobytes()
        if (headers != headers[0]).any() or stated != np.array(checksums, "<u4").tobytes():
            return None
        data = {}
        lengths = {}
        for (name, dtype, shape), (rows, _, first) in zip(self._layout, columns, strict=True):
            flat = table[:, offset : offset + len(first)].flatten()
            data[name] = flat.view(dtype).reshape(len(payloads), rows, *shape)
            lengths[name] = np.full(len(payloads), rows, np.int64)
            offset += len(first)
        return data, lengths

    def decode(self, payloads: Sequence[Sequence[Column]]) -> Decoded:
        """Returns the payloads stacked by field and zero-padded in time, and their lengths."""
        data = {}
        lengths = {}
        for index, (name, dtype, shape) in enumerate(self._layout):
            columns = [payload[index] for payload in payloads]
            rows = [column.rows for column in columns]
            longest = max(rows)
            row_bytes = self._row_bytes[index]
            allocate = np.empty if min(rows) == longest else np.zeros
            try:
                flat = allocate(len(payloads) * longest * row_bytes, np.uint8)
            except MemoryError:
                raise _explain_memory_error(name, columns, row_bytes) from None
            _decode_into(flat.data, columns, row_bytes)
            data[name] = flat.view(dtype).reshape(len(payloads), longest, *shape)
            lengths[name] = np.array(rows, np.int64)
        return data, lengths


def _decode_into(view: memoryview, columns: Sequence[Column], row_bytes: int) -> None:
    """Decodes each column into its own slice of `view`. Threads help: zstd releases the GIL."""
    stride = len(view) // len(columns)

    def fill_every(step: int, first: int) -> None:
        for position in range(first, len(columns), step):
            rows, encoding, data = columns[position]
            target = view[position * stride : position * stride + rows * row_bytes]
            if encoding == _RAW:
                target[:] = data
            elif not _decompress(data, target):
                raise CorruptPayloadError(position)

    threads = min(len(view) // _BYTES_PER_THREAD, _MAX_THREADS)
    if threads < 2 or (threads := min(threads, usable_cores())) < 2:
        fill_every(1, 0)
        return
    with concurrent.futures.ThreadPoolExecutor(threads, "decoder") as pool:
        list(pool.map(functools.partial(fill_every, threads), range(threads)))


def _decompress(data: memoryview, target: memoryview) -> bool:
    """Decompresses straight into `target`, so a frame with a false size allocates nothing."""
    try:
        reader = _zstd.decompressor.stream_reader(data)
        return reader.readinto(target) == len(target) and not reader.read(1)
    except zstandard.ZstdError:
        return False


def _explain_memory_error(name: str, columns: Sequence[Column], row_bytes: int) -> HeadraceError:
    """Returns the error for a batch that could not be allocated.

    One payload with a false length must be reported as corrupt, and not as too large a batch.
    """
    position, longest = max(enumerate(columns), key=lambda pair: pair[1].rows)
    size = longest.rows * row_bytes
    if longest.encoding == _ZSTD and not _decompress(longest.data, np.empty(size, np.uint8).data):
        return CorruptPayloadError(position)
    return RefusedError(
        f"Padded to its longest trajectory, field {name!r} of this batch needs "
        f"{format_bytes(size * len(columns))}, which is more memory than there is. Ask for "
        "smaller batches, or lower the table's max_decoded_bytes to drop such trajectories."
    )


def signature_of(trajectory: Mapping[str, ArrayLike]) -> Signature:
    fields = []
    for name, value in trajectory.items():
        if not isinstance(name, str):
            raise RefusedError(f"A field's name must be a string, not {name!r}.")
        array = as_array(name, value)
        if array.ndim == 0:
            raise RefusedError(f"Field {name!r} is not an array with time as its first axis.")
        dtype = array.dtype.str[1:] if array.dtype.kind in "SU" else array.dtype.name
        fields.append(Field(name, dtype, array.shape[1:]))
    return make_signature(fields)


def as_array(name: str, value: ArrayLike) -> Array:
    _check_unmasked(f"Field {name!r}", value)
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise RefusedError(f"Field {name!r} is not an array: {error}") from None


def as_bytes(what: str, value: Any) -> bytes:
    """Converts `value`, but refuses object arrays and numbers, which give pointers or zeros."""
    _check_unmasked(what, value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.tobytes()
    if not isinstance(value, np.ndarray | numbers.Number):
        with contextlib.suppress(TypeError, ValueError):
            return bytes(value)
    kind = "an array of objects" if isinstance(value, np.ndarray) else type(value).__name__
    raise RefusedError(f"{what} must be bytes, not {kind}. Serialise them first.")


def _check_unmasked(what: str, value: Any) -> None:
    if isinstance(value, np.ndarray) and hasattr(value, "mask") and value.mask.any():
        raise RefusedError(f"{what} has masked entries, which bytes cannot show. Fill them.")
