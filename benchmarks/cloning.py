"""Behaviour cloning from end to end: its quality, its ending and its memory.

    python benchmarks/cloning.py [clone] [ending] [memory]

Each line printed is JSON.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from gymnasium.spaces import Box, Discrete
from harness import peak_rss_mb, started

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from minari_files import write_dataset

HEADRACE = [sys.executable, "-P", "-m", "headrace.cli"]
LIMIT_SECONDS = 900


def headrace(*arguments):
    command = [*HEADRACE, *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=LIMIT_SECONDS)
    return done.stdout


def evaluate(run):
    return json.loads(headrace("eval", run, "--episodes=100", "--seed=7", "--json"))["mean_return"]


def last_row(run):
    metrics = Path(run, "metrics.jsonl")
    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return json.loads(lines[-1]) if lines else {}


def expert(env, target):
    if not Path(env).exists():
        goal = f"--set=target_return={target}"
        headrace("train", f"--env={env}", goal, f"--out={env}")
        headrace("record", env, "--episodes=200")
    return f"--set=dataset={env}/dataset"


def clone():
    for env, target in (("CartPole-v1", 475), ("Acrobot-v1", -90)):
        copy, tuned = f"{env}-clone", f"{env}-tuned"
        flags = ["--actors=4", "--learners=2", f"--out={copy}"]
        headrace("train", expert(env, target), *flags)
        headrace(
            "train", f"--env={env}", f"--set=start_from={copy}", f"--out={tuned}", "--steps=3e4"
        )
        yield {
            "env": env,
            **{key: last_row(copy)[key] for key in ("steps", "held_out_loss")},
            "expert": evaluate(env),
            "clone": evaluate(copy),
            "clone_after_ppo": evaluate(tuned),
        }


def watched(run, *flags):
    """The exit status, the output, and for each of its processes the role and peak RSS."""
    peaks, end = {}, time.monotonic() + LIMIT_SECONDS
    with Path(f"{run}.log").open("w+") as log:
        command = [*HEADRACE, "train", f"--out={run}", *flags]
        with started(*command, stdout=log, stderr=log) as launcher:
            while launcher.poll() is None and time.monotonic() < end:
                with contextlib.suppress(psutil.Error, TypeError, ValueError):  # it is exiting
                    for child in launcher.children():
                        words = child.cmdline()
                        peaks[child] = words[words.index("headrace.cli") + 1], peak_rss_mb(child)
                time.sleep(0.2)
            return launcher.returncode, Path(log.name).read_text(), peaks


def ending():
    flags = ["--set=dataset.epochs=1000", "--set=updates=2000", "--actors=32"]
    status, output, peaks = watched("ending", expert("CartPole-v1", 475), *flags)
    seconds = time.time() - Path("ending/metrics.jsonl").stat().st_mtime
    row, summary = last_row("ending"), json.loads(Path("ending/summary.json").read_text())
    yield {
        "status": status,
        "updates": summary["updates"],
        "checkpoint": summary["checkpoint"],
        "seconds_from_last_update_to_exit": round(seconds, 1),
        "feeders": row["actors"],
        "share_of_feeder_time_blocked": row["actor_time/table_full"],
        "queue_fill": row["queue_fill"],
        "why": [line for line in output.splitlines() if "ended" in line],
        "tracebacks": output.count("Traceback"),
        "left_running": sum(child.is_running() for child in peaks),
    }


def noise(count, length=200, width=1000):
    """Episodes that do not compress."""
    random = np.random.default_rng(0)
    for _ in range(count):
        yield {
            "observations": random.random((length + 1, width), np.float32),
            "actions": random.integers(0, 2, length),
            "rewards": np.zeros(length),
            "terminations": np.arange(length) == length - 1,
            "truncations": np.zeros(length, bool),
        }


def memory():
    for count in (250, 2500):
        folder = write_dataset(
            Path(f"noise-{count}"), Box(0, 1, (1000,)), Discrete(2), noise(count)
        )
        flags = [f"--set=dataset={folder}", "--set=replay.max_bytes=32MB", "--actors=2"]
        status, _, peaks = watched(f"memory-{count}", *flags)
        by_size = sorted(peaks.values(), key=lambda peak: peak[1])
        yield {
            "dataset_mb": round(sum(file.stat().st_size for file in folder.rglob("*")) / 1e6),
            "status": status,
            "steps": last_row(f"memory-{count}")["steps"],
            "peak_rss_mb": {role: round(size) for role, size in by_size},
        }


if __name__ == "__main__":
    parts = {part.__name__: part for part in (clone, ending, memory)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    chosen = [parts[name] for name in parser.parse_args().parts or parts]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for part in chosen:
            for result in part():
                print(json.dumps({"part": part.__name__, **result}), flush=True)
