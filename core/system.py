"""The system calls that only Linux has, each with its fallback for other systems.

The one exception is `envs/sentry.py`, which reads /proc itself because it may not import Headrace.
"""

import contextlib
import ctypes
import fcntl
import functools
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
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_LARGEST_MMAP_THRESHOLD = 32 << 20
_PR_SET_PDEATHSIG = 1
_LOWER_PRIORITY = 5
_MACOS_MAX_FILES = 10_240
"""macOS reports an infinite hard limit on open files, but refuses a soft limit above this."""


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if _IS_LINUX else range(os.cpu_count() or 1))


def cgroups(controller: str) -> list[Path]:
    """Returns the folders of this process's cgroup and of its ancestors, in cgroup v2 and v1.

    Slurm and systemd set their limits in the process's own cgroup, and a container in the topmost
    one that it can see. Any folder may be missing, and on other systems all are.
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
    """Has the kernel send SIGCONT when the parent dies, so that a suspended process notices.

    On other systems the process stays suspended.
    """
    if _IS_LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)


@functools.cache  # so that it happens once
def lower_priority() -> None:
    """Gives the calling thread a third of the usual weight when it competes for a core."""
    os.nice(_LOWER_PRIORITY)
    # With Linux's autogroups, niceness counts only within a session, and each child has its own.
    if os.getsid(0) == os.getpid():
        with contextlib.suppress(OSError):
            Path("/proc/self/autogroup").write_text(str(_LOWER_PRIORITY))


def raise_file_limit() -> None:
    """Raises the soft limit on open files as far as the system allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, _MACOS_MAX_FILES) if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))


def make_memory_file(name: str, size: int) -> int:
    """Creates a memfd of a fixed size, and returns its descriptor.

    The kernel frees the file when its last user ends, even if that process is killed.
    """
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
    """Opens the memfd that process `pid` holds as `descriptor`, and returns a new descriptor.

    Raises OSError unless that file is called `name` and this process is allowed to see it.
    """
    if not _IS_LINUX:
        raise OSError("this system has no memfd")
    # If the server is on another host, its pid and descriptor mean an unrelated file on this one.
    # O_PATH lets us check the name without opening that file.
    handle = os.open(f"/proc/{pid}/fd/{descriptor}", os.O_PATH)
    try:
        path = Path(f"/proc/self/fd/{handle}")
        if str(path.readlink()) != f"/memfd:{name} (deleted)":
            raise FileNotFoundError(name)
        return os.open(path, os.O_RDWR)
    finally:
        os.close(handle)


def share_one_heap(keep_bytes: int) -> None:
    """Makes glibc use one arena, and keep up to `keep_bytes` of freed memory in it."""
    if _IS_GLIBC:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
        mallopt(_M_TRIM_THRESHOLD, keep_bytes)


def trim_heap() -> None:
    """Makes glibc return the free pages of its heap to the kernel."""
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
