"""All that only Linux has, each with what stands in for it elsewhere.

`envs/sentry.py` also reads /proc, since it may import nothing of ours.
"""

import contextlib
import ctypes
import fcntl
import os
import platform
import resource
import signal
import sys
from pathlib import Path

_IS_LINUX = sys.platform == "linux"
_IS_GLIBC = platform.libc_ver()[0] == "glibc"
_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGEST_MMAP_THRESHOLD = 32 << 20
_SET_PARENT_DEATH_SIGNAL = 1
_MOST_FILES_ELSEWHERE = 10_240
"""macOS calls its hard limit infinite, and refuses a soft one above this."""


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if _IS_LINUX else range(os.cpu_count() or 1))


def cgroups(controller: str) -> list[Path]:
    """Returns the folders of this process's cgroup and of those above it, in v2 and in v1.

    Slurm and systemd set their limits in the process's own, and a container in the topmost that it
    can see. A folder may be missing, as all are on any other system.
    """
    folders: list[Path] = []
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root = _CGROUP / controller if controllers else _CGROUP
                path = Path(own.lstrip("/"))
                folders += [root / each for each in (path, *path.parents)]
    return folders


def loopback_interface() -> str:
    return "lo" if _IS_LINUX else "lo0"


def wake_when_parent_dies() -> None:
    """A paused process must run to notice. Elsewhere it stays paused."""
    if _IS_LINUX:
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGCONT)


def raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = max(soft, _MOST_FILES_ELSEWHERE) if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def make_memory_file(name: str, size: int) -> int:
    """A descriptor. The file ends with its last user, however that dies."""
    if not _IS_LINUX or not hasattr(os, "memfd_create"):
        raise OSError("this system has no memfd")
    descriptor = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def open_memory_file(pid: int, descriptor: int, name: str) -> int:
    """Raises OSError unless that process has the file by that name, and lets us see it."""
    if not _IS_LINUX:
        raise OSError("this system has no memfd")
    # A server on another host names a stranger's file here, so we look before we open.
    handle = os.open(f"/proc/{pid}/fd/{descriptor}", os.O_PATH)
    try:
        path = Path(f"/proc/self/fd/{handle}")
        if str(path.readlink()) != f"/memfd:{name} (deleted)":
            raise FileNotFoundError(name)
        return os.open(path, os.O_RDWR)
    finally:
        os.close(handle)


def share_one_heap(keep_bytes: int) -> None:
    if _IS_GLIBC:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
        mallopt(_M_TRIM_THRESHOLD, keep_bytes)


def trim_heap() -> None:
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
