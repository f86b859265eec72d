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
def training(*command, **options):
    """Starts a trainer quietly, and stops it in good order after the block. It must not fail."""
    with started(*command, stdout=subprocess.DEVNULL, **options) as process:
        yield process
        if process.poll() is None:
            process.terminate()
            process.wait(60)
        elif process.returncode:
            raise SystemExit(f"{' '.join(process.args)} ended with status {process.returncode}.")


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
