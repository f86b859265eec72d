"""Behaviour cloning from end to end: its quality, its ending and its memory.

    python benchmarks/cloning.py [clone] [controller] [ending] [memory] [rows]

Each line printed is JSON.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np
import psutil
from gymnasium.spaces import Box, Discrete
from harness import peak_rss_mb, started

from headrace.api import load_policy

sys.path += [str(Path(__file__).parent.parent / name) for name in ("examples", "tests")]
import tank
from minari_files import write_dataset

HEADRACE = [sys.executable, "-P", "-m", "headrace.cli"]
LIMIT_SECONDS = 900
RL_STEPS = {"ppo": 100_000, "sac": 8_000}
EPISODES = 48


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
        copy = f"{env}-clone"
        headrace("train", expert(env, target), f"--out={copy}")
        yield {
            "env": env,
            **{key: last_row(copy)[key] for key in ("steps", "held_out_loss")},
            "expert": evaluate(env),
            "clone": evaluate(copy),
        }


def controller():
    """The guide's path: a scripted controller's CSV log, its clone, and RL from that clone."""
    tank.write_log("tank.csv")
    for seed in OPTIONS.seeds:
        copy = f"tank-{seed}"
        if not Path(copy).exists():
            headrace("train", tank_log("tank.csv"), f"--seed={seed}", f"--out={copy}")
        result = {
            "seed": seed,
            "controller": tank.mean_return(tank.controller),
            "clone": tank.mean_return(load_policy(copy).act),
        }
        for agent in OPTIONS.agents:
            steps, run = RL_STEPS[agent], f"{copy}-{agent}"
            flags = [f"--set=start_from={copy}", f"--set=algorithm={agent}", f"--steps={steps}"]
            flags += [f"--set=eval={{every_steps: {steps // 16}, episodes: {EPISODES}}}"]
            headrace("train", "--env=tank:Tank-v0", *flags, f"--seed={seed}", f"--out={run}")
            rows = Path(run, "evaluations.jsonl").read_text().splitlines()
            returns = [json.loads(row)["mean_return"] for row in rows]
            # The first falls in the warm-up, so it is the clone's score on the run's own episodes.
            result[f"{agent}_first_and_worst_evaluation"] = returns[0], min(returns)
            result[agent] = tank.mean_return(load_policy(run, checkpoint="last").act)
        yield result


def tank_log(path):
    columns = "observations: [level, target, demand], actions: valve, reward: reward"
    return f"--set=dataset={{path: {path}, episode: batch, {columns}}}"


def watched(run, *flags):
    """The exit status, the output, and for each of its processes the role and peak RSS."""
    peaks, end = {}, time.monotonic() + LIMIT_SECONDS
    with Path(f"{run}.log").open("w+") as log:
        command = [*HEADRACE, "train", f"--out={run}", *flags]
        with started(*command, stdout=log, stderr=log) as launcher:
            while launcher.poll() is None and time.monotonic() < end:
                with contextlib.suppress(psutil.Error, TypeError, ValueError):  # it is exiting
                    peaks[launcher] = "train", peak_rss_mb(launcher)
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
        flags.append("--set=dataset.epochs=1")
        status, _, peaks = watched(f"memory-{count}", *flags)
        by_size = sorted(peaks.values(), key=lambda peak: peak[1])
        yield {
            "dataset_mb": round(sum(file.stat().st_size for file in folder.rglob("*")) / 1e6),
            "status": status,
            "steps": last_row(f"memory-{count}")["steps"],
            "peak_rss_mb": {role: round(size) for role, size in by_size},
        }


def rows():
    """Logs of 50 interleaved plants. For comparison, DuckDB alone reads each, and sorts nothing."""
    for count in (1_000_000, 10_000_000):
        log, run = f"rows-{count}.csv", f"rows-{count}"
        duckdb.sql(f"""
            COPY (
                SELECT *, round(least(90, greatest(10, 52 + 0.8 * (target - level))), 3) AS valve,
                    round(-abs(level - target) / 100, 3) AS reward
                FROM (
                    SELECT i % 50 + i // 10000 * 50 AS batch, round(200 * random(), 3) AS level,
                        round(60 + 80 * random(), 3) AS target, round(5 * random(), 3) AS demand
                    FROM range({count}) AS numbers(i)
                )
            ) TO '{log}'""")
        began = time.process_time()
        duckdb.sql(f"SELECT sum(COLUMNS(*)) FROM '{log}'").fetchall()
        scan_seconds = time.process_time() - began
        began = sum(os.times()[2:4])
        status, _, peaks = watched(run, tank_log(log), "--set=updates=50")
        yield {
            "rows": count,
            "file_mb": round(Path(log).stat().st_size / 1e6),
            "status": status,
            **{key: last_row(run)[key] for key in ("steps", "held_out_loss")},
            "cpu_seconds": round(sum(os.times()[2:4]) - began, 1),
            "duckdb_scan_cpu_seconds": round(scan_seconds, 1),
            "peak_rss_mb": {role: round(size) for role, size in peaks.values()},
        }


if __name__ == "__main__":
    parts = {part.__name__: part for part in (clone, controller, ending, memory, rows)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="for controller")
    parser.add_argument("--agents", nargs="*", default=list(RL_STEPS), help="for controller")
    parser.add_argument("--out", help="keep the runs in this folder, and reuse its clones")
    OPTIONS = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(OPTIONS.out or scratch):
        shutil.copy(tank.__file__, ".")
        for name in OPTIONS.parts or parts:
            for result in parts[name]():
                print(json.dumps({"part": name, **result}), flush=True)
