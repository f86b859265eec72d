"""Runs a command with loopback only, so that nothing of it is left afterwards."""

import contextlib
import os
import subprocess

import psutil

# When the first process of a PID namespace ends, the kernel ends all the others. A private
# /dev/shm takes their shared memory with them.
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
_SET_UP = 'ip link set lo up && mount -t tmpfs tmpfs /dev/shm && exec "$@"'
_SPARE_SECONDS = 10


@contextlib.contextmanager
def isolated(command, seconds, folder, **streams):
    """Yields the parent of all its processes. They end soon after `seconds` even if we die."""
    deadline = ["timeout", "--signal=KILL", seconds + _SPARE_SECONDS]
    parent = psutil.Popen(
        [str(part) for part in (*_UNSHARE, "sh", "-c", _SET_UP, "-", *deadline, *command)],
        env=os.environ | {"TMPDIR": str(folder), "CUDA_VISIBLE_DEVICES": ""},
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        **streams,
    )
    try:
        yield parent
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            # The parent outlives its child until the namespace is empty, so it is worth waiting on.
            for process in parent.children() or [parent]:
                process.kill()
        parent.wait()


def total_pss_bytes(parent):
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in parent.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
    return total
