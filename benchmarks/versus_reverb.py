"""Headrace and Reverb in turn, as a queue of 256 trajectories of 64 steps, on the same data.

    python benchmarks/versus_reverb.py

`steps` is another job: a learner draws batches of 256 single steps from a prioritized table of
50,000, and sets their priorities.

It installs Reverb in an environment of its own, which takes Python 3.11. Reverb listens on every
interface, so the measuring is done in a new network namespace. Each line printed is JSON.
"""

import argparse
import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import replay_server, rss_mb, started

from headrace.core.spaces import EnvConfig
from headrace.envs.factory import make_envs

HERE = Path(__file__).parent
STEPS, CAPACITY, FILL = 64, 256, 2048
SINGLE_STEPS = 50_000
REVERB_ADDRESS = "127.0.0.1:42117"
PRIORITIZED = ["--set=replay.sampler=prioritized", "--set=replay.priority_exponent=0.6"]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


def record(name):
    """128 trajectories: random play in 16 games, or four floats a step."""
    rng = np.random.default_rng(0)
    if name == "steps":
        return rng.normal(size=(SINGLE_STEPS, 41)).astype(np.float32)
    if name == "vectors":
        return rng.normal(size=(128, STEPS, 4)).astype(np.float32)
    env = make_envs(EnvConfig(id=f"procgen:{name}"), None, count=16, seed=0)
    ids, seen = env.receive().rows[""].ids, []
    for _ in range(8 * STEPS):
        env.send("", ids, {"action": rng.integers(0, 15, 16)})
        seen.append(env.receive().rows[""].observations["observation"].copy())
    frames = np.stack(seen, 1)
    env.close()
    return frames.reshape(128, STEPS, 64, 64, 3)


def progress(server, *roles):
    """Each role's count, the server's CPU time, and the time."""
    counts = []
    for process in roles:
        print(file=process.stdin, flush=True)
        counts.append(int(process.stdout.readline()))
    return np.array([*counts, sum(server.cpu_times()[:2]), time.monotonic()])


class System:
    def __init__(self, name, python, settings=()):
        self.name, self.python, self.settings = name, python, settings

    def role(self, role, address, data, writers=1, amount=0):
        command = [self.python, HERE / "queue_roles.py", self.name, role, address, data]
        quiet = subprocess.DEVNULL if self.name == "reverb" else None
        return started(*command, writers, amount, stderr=quiet, **PIPES)

    @contextlib.contextmanager
    def server(self, capacity, is_prioritized=False):
        if self.name == "headrace":
            flags = ["--max-bytes=8GB", f"--set=replay.max_items={capacity}"]
            flags += [f"--set={setting}" for setting in self.settings]
            with replay_server(*flags, *is_prioritized * PRIORITIZED) as server:
                yield server
        else:
            role = "serve-prioritized" if is_prioritized else "serve"
            with self.role(role, REVERB_ADDRESS, "", amount=capacity) as server:
                assert server.stdout.readline() == "ready\n"
                server.address = REVERB_ADDRESS
                yield server

    def throughput(self, data, writers, seconds, in_flight=8):
        with (
            self.server(CAPACITY) as server,
            self.role("write", server.address, data, writers, in_flight) as writer,
            self.role("read", server.address, data) as reader,
        ):
            mark = functools.partial(progress, server, writer, reader)
            give_up = time.monotonic() + 120
            while mark()[1] < CAPACITY and time.monotonic() < give_up:
                time.sleep(0.2)
            before = mark()
            while time.monotonic() < give_up:  # until the writers' buffers have stopped filling
                time.sleep(1.5)
                earlier, before = before, mark()
                written, read, *_ = before - earlier
                if written < 1.1 * read:
                    break
            time.sleep(seconds)
            written, read, cpu, elapsed = mark() - before
        moved = min(written, read)  # so that emptying a buffer earns nothing
        return moved * STEPS / elapsed, cpu / moved * 1e6

    def sampling(self, data, seconds):
        with (
            self.server(SINGLE_STEPS, is_prioritized=True) as server,
            self.role("learn", server.address, data) as learner,
        ):
            give_up = time.monotonic() + 120
            while progress(server, learner)[0] < 10_000 and time.monotonic() < give_up:
                time.sleep(0.2)
            before = progress(server, learner)
            time.sleep(seconds)
            drawn, cpu, elapsed = progress(server, learner) - before
        return drawn / elapsed, cpu / drawn * 1e6

    def steps_per_gb(self, data):
        with self.server(FILL) as server:
            idle = rss_mb(server)
            with self.role("fill", server.address, data, amount=FILL) as writer:
                assert writer.wait(300) == 0
            return FILL * STEPS / (rss_mb(server) - idle) * 1000


def compare(ours, reverb, data, writers, arguments):
    rounds = []
    for _ in range(arguments.rounds):
        if not writers:
            seconds = arguments.seconds
            rounds.append((*ours.sampling(data, seconds), *reverb.sampling(data, seconds)))
            continue
        # Reverb is given the better of these limits on its writers' items in flight.
        theirs = [
            reverb.throughput(data, writers, arguments.seconds, n) for n in arguments.in_flight
        ]
        rounds.append((*ours.throughput(data, writers, arguments.seconds), *max(theirs)))
    rate, cpu, their_rate, their_cpu = map(statistics.median, zip(*rounds, strict=True))
    ratios = [round(ours / theirs, 2) for ours, _, theirs, _ in rounds]
    return {
        "steps_per_second": [round(rate), round(their_rate)],
        "speed_ratio": round(rate / their_rate, 2),
        "speed_ratio_by_round": ratios,
        "server_cpu_us_per_trajectory": [round(cpu), round(their_cpu)],
        "cpu_ratio": round(cpu / their_cpu, 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", nargs="+", default=["starpilot", "coinrun", "vectors", "steps"])
    parser.add_argument("--writers", nargs="+", type=int, default=[1, 16, 256])
    parser.add_argument("--in-flight", nargs="+", type=int, default=[8])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--set", action="append", default=[], help="for Headrace's server")
    parser.add_argument("--reverb-venv", type=Path, default=HERE.parent / ".cache/reverb")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    python = arguments.reverb_venv / "bin/python"
    if not arguments.isolated:
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", arguments.reverb_venv], check=True)
        install = ["-m", "pip", "install", "-q", "dm-reverb[tensorflow]==0.14.0"]
        subprocess.run([python, *install], check=True)
        script = 'ip link set lo up && exec "$@" --isolated'
        os.execvp("unshare", ["unshare", "-rn", "sh", "-c", script, "-", sys.executable, *sys.argv])

    ours, reverb = System("headrace", sys.executable, arguments.set), System("reverb", python)
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.data:
            np.save(data := Path(folder, "data.npy"), record(name))
            for writers in [0] if name == "steps" else arguments.writers:
                result = compare(ours, reverb, data, writers, arguments)
                print(json.dumps({"data": name, "writers": writers, **result}), flush=True)
            if name == "starpilot":
                held = [round(system.steps_per_gb(data)) for system in (ours, reverb)]
                result = {"data": name, "steps_per_gb": held, "ratio": round(held[0] / held[1], 2)}
                print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
