"""What a process finds out about its machine."""

import sys
import time

import pytest
from support import wait_until

from headrace.core import machine, system
from headrace.core.errors import ConfigError
from headrace.core.machine import CpuLoad
from headrace.experiment.config import replay_config
from headrace.replay.config import check_budget_fits


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Puts this process into the cgroup job/step, in v2 and v1, and writes the given files."""

    def write(files):
        own = "4:memory:/job/step\n2:cpu,cpuacct:/job/step\n0::/job/step"
        for name, text in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(system, "_CGROUP", tmp_path)
    monkeypatch.setattr(system, "_OWN_CGROUPS", tmp_path / "own")
    return write


@pytest.mark.parametrize(
    ("files", "is_limited"),
    [
        ({"cpu.max": "50000 100000"}, True),
        ({"job/cpu.max": "50000 100000", "job/step/cpu.max": "800000 100000"}, True),
        ({"other/cpu.max": "50000 100000", "cpu.max": "max 100000"}, False),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, False),
    ],
)
def test_threads_follow_the_tightest_quota(files, is_limited, cgroups, monkeypatch):
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(64))
    cgroups(files)
    assert machine.usable_cores() == (1 if is_limited else 64)


@pytest.mark.parametrize(
    "file",
    [
        *("memory.max", "job/memory.max", "job/step/memory.max"),
        *("memory/memory.limit_in_bytes", "memory/job/step/memory.limit_in_bytes"),
    ],
)
def test_a_budget_that_cannot_fit_the_processs_cgroup_is_refused(file, cgroups):
    cgroups({"job/step/memory.max": "max", "other/memory.max": "1000", file: "330000000"})
    check_budget_fits(replay_config({"replay": {"max_bytes": "199MB"}}))
    tables = {name: {"max_bytes": "101MB"} for name in "ab"}
    with pytest.raises(ConfigError, match=r"has 330 MB\. .* replay\.max_bytes below 200 MB"):
        check_budget_fits(replay_config({"replay": {"tables": tables}}))


@pytest.mark.parametrize("reason", ["growth", "time"])
def test_holes_in_the_heap_are_given_back(reason, monkeypatch):
    monkeypatch.setattr(machine, "_TRIM_SECONDS", 0 if reason == "time" else 1e9)
    if reason == "time":
        monkeypatch.setattr(machine, "_TRIM_GROWTH_BYTES", 1e12)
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
        {"job/cpu.max": "50000 100000", "job/cpu.stat": "usage_usec 2500000\nuser_usec 7"},
        {"cpu.max": "50000 100000", "cpuacct/cpuacct.usage": "2500000000"},
    ],
)
def test_under_a_quota_only_the_containers_own_use_counts(files, cgroups):
    cgroups(files)
    assert (machine.core_capacity(), machine.busy_seconds()) == (0.5, 2.5)


def test_a_process_counts_its_childrens_work_as_its_own(launch):
    child = launch(sys.executable, "-c", "while True: pass")
    load, started = CpuLoad(), time.monotonic()
    load.recent()
    before = sum(child.process.cpu_times()[:2])
    wait_until(lambda: sum(child.process.cpu_times()[:2]) > before + 0.5)
    found = load.recent()
    assert found["cpu/own"] * (time.monotonic() - started) > 0.45
    assert found["cpu/busy"] > 0.8 * found["cpu/own"]
