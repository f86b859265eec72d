"""What a process finds out about its machine."""

import sys
import time

import pytest
from support import wait_until

from headrace.core import machine, system
from headrace.core.cpu_load import CpuLoad


@pytest.mark.parametrize(
    ("files", "is_limited"),
    [
        ({"cpu.max": "50000 100000"}, True),
        ({"cpu.max": "max 100000"}, False),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, False),
    ],
)
def test_threads_follow_the_containers_quota(files, is_limited, tmp_path, monkeypatch):
    monkeypatch.setattr(system, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(64))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert machine.usable_cores() == (1 if is_limited else 64)


@pytest.mark.parametrize("reason", ["growth", "time"])
def test_holes_in_the_heap_are_given_back(reason, monkeypatch):
    monkeypatch.setattr(machine, "_TRIM_SECONDS", 0 if reason == "time" else 1e9)
    if reason == "time":
        monkeypatch.setattr(machine, "_GROWTH_WORTH_TRIMMING", 1e12)
    trimmer = machine.HeapTrimmer()
    trimmer.after_work()
    blocks = [b"x" * 100_000 + bytes([number % 256]) for number in range(3000)]
    blocks = blocks[::-20]  # those that stay keep the heap from shrinking by itself
    with_holes = machine.resident_bytes()
    trimmer.after_work()
    assert machine.resident_bytes() < with_holes - 200e6


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000", "cpu.stat": "usage_usec 2500000\nuser_usec 7"},
        {"cpu.max": "50000 100000", "cpuacct/cpuacct.usage": "2500000000"},
    ],
)
def test_under_a_quota_only_the_containers_own_use_counts(files, tmp_path, monkeypatch):
    monkeypatch.setattr(system, "_CGROUP", tmp_path)
    (tmp_path / "cpuacct").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert (machine.core_capacity(), machine.busy_seconds()) == (0.5, 2.5)


def test_a_process_counts_its_childrens_work_as_its_own(launch):
    child = launch(sys.executable, "-c", "while True: pass")
    load, started = CpuLoad(), time.monotonic()
    load.lately()
    before = sum(child.process.cpu_times()[:2])
    wait_until(lambda: sum(child.process.cpu_times()[:2]) > before + 0.5)
    found = load.lately()
    assert found["cpu/own"] * (time.monotonic() - started) > 0.45
    assert found["cpu/busy"] > 0.8 * found["cpu/own"]
