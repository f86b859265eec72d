"""What the benchmarks share: starting processes, ending them, and reading their memory."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import psutil


@contextlib.contextmanager
def started(*command, **options):
    process = psutil.Popen([str(part) for part in command], text=True, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()


@contextlib.contextmanager
def replay_server(*flags):
    """The server's process, with its `address`."""
    command = [sys.executable, "-P", "-m", "headrace.cli", "replay", "--listen=127.0.0.1:0"]
    with started(*command, *flags, stdout=subprocess.PIPE) as server:
        server.address = server.stdout.readline().split()[-1]
        yield server


def rss_mb(process):
    return process.memory_info().rss / 1e6


def peak_rss_mb(process):
    """The kernel's own high-water mark, which no spike between samples can escape."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e6
