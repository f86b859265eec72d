"""A table's slots in shared memory, through which clients on its host pass payloads."""

import functools
import mmap
import os
import resource
import secrets
import struct
import weakref

from ..proto import replay_pb2 as pb
from .system import make_memory_file, open_memory_file

_SLOT_BYTES = 8 << 20
"""The file is sparse, so a slot costs only the pages that are written."""
_STAMP = struct.Struct("<Q")
_PREFIX = "headrace-"
_NO_KEY = 2**64 - 1
SMALLEST_SHARED = 128 << 10
LARGEST_SHARED = _SLOT_BYTES - _STAMP.size
NO_SLOT = -1
PLACEHOLDER = b"\0"
"""A Write stream carries this byte in place of a payload that is in a slot."""

_opened: "weakref.WeakValueDictionary[str, SharedMemory]" = weakref.WeakValueDictionary()


def footprint(size: int) -> int:
    """Returns the bytes of the pages that a payload of `size` takes in its slot."""
    return -(-(_STAMP.size + size) // mmap.PAGESIZE) * mmap.PAGESIZE


class SharedMemory:
    """A memory file of equal slots. Each holds a stamp (its item's key), then a payload."""

    def __init__(self, descriptor: int, name: str) -> None:
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.address = pb.SharedMemory(pid=os.getpid(), descriptor=descriptor, name=name)
        self._descriptor = descriptor

    @classmethod
    def create(cls, slots: int) -> "SharedMemory | None":
        name = secrets.token_hex(16)
        try:
            memory = cls(make_memory_file(_PREFIX + name, slots * _SLOT_BYTES), name)
            memory.shrink(0, 0)  # fail now if a sandbox forbids freeing pages
        except OSError:
            return None
        return memory

    @classmethod
    def open(cls, address: pb.SharedMemory) -> "SharedMemory | None":
        """Returns None if the server has another host, container or user than this process."""
        if memory := _opened.get(address.name):
            return memory
        try:
            descriptor = open_memory_file(address.pid, address.descriptor, _PREFIX + address.name)
        except OSError:
            return None
        memory = _opened[address.name] = cls(descriptor, address.name)
        return memory

    def mapped(self) -> "SharedMemory | None":
        """Maps the file for reading and returns self, or None if address space is limited."""
        try:
            return self if self._map else None
        except OSError:
            return None

    @functools.cached_property
    def _map(self) -> mmap.mmap:
        if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
            raise OSError("under `ulimit -v`, the sparse file would use up the address space")
        mapping = mmap.mmap(self._descriptor, 0)
        mapping.madvise(mmap.MADV_DONTDUMP)  # a core dump would allocate the whole sparse file
        return mapping

    def write(self, slot: int, payload: bytes | memoryview) -> None:
        """Writes with `pwrite`, which releases the GIL and needs no mapping in the writer."""
        if os.pwrite(self._descriptor, payload, slot * _SLOT_BYTES + _STAMP.size) < len(payload):
            raise OSError("out of shared memory")

    def view(self, slot: int, size: int) -> memoryview:
        start = slot * _SLOT_BYTES + _STAMP.size
        return memoryview(self._map)[start : start + size]

    def stamp(self, slot: int, key: int = _NO_KEY) -> None:
        _STAMP.pack_into(self._map, slot * _SLOT_BYTES, key)

    def holds(self, slot: int, key: int) -> bool:
        return bool(_STAMP.unpack_from(self._map, slot * _SLOT_BYTES) == (key,))

    def is_stamped(self, slot: int) -> bool:
        """Returns false for a slot whose pages the server has given back to the system."""
        return any(os.pread(self._descriptor, _STAMP.size, slot * _SLOT_BYTES))

    def resident_bytes(self) -> int:
        return 512 * os.fstat(self._descriptor).st_blocks

    def shrink(self, slot: int, kept: int) -> None:
        """Frees a slot's memory past its first `kept` bytes, which must be whole pages."""
        if kept < _SLOT_BYTES:
            self._map.madvise(mmap.MADV_REMOVE, slot * _SLOT_BYTES + kept, _SLOT_BYTES - kept)
