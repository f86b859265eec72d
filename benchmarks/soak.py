"""Trains for two hours, and gives the slope of each process's memory.

    python benchmarks/soak.py
    python benchmarks/soak.py pendulum --minutes 5 -- --set target_return=null

Arguments after `--` go to `headrace train`. Each line printed is JSON: one for each process, then
one for the run. Samples go to samples.jsonl in `--out` as they are taken. The exit status is 1 if
the run ended early.
"""

import argparse
import concurrent.futures
import contextlib
import json
import math
import statistics
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path

import learning
import psutil

STEPS_OUT_OF_REACH = 10**12


def sample(process):
    command, memory = process.cmdline(), process.memory_full_info()
    role = " ".join(command[1:])[:80]  # for others, such as multiprocessing's resource tracker
    if "headrace.cli" in command:
        role = command[command.index("headrace.cli") + 1]
    return {
        "role": role,
        "pid": process.pid,
        "pss_mb": round(memory.pss / 1e6, 2),
        "rss_mb": round(memory.rss / 1e6, 2),
        # The kernel may take back a library's pages, which would hide a leak in the others.
        "anonymous_mb": round((memory.rss - memory.shared) / 1e6, 2),
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
    }


def keep_sampling(path, period, limit, ended):
    """Stops short of `limit`, since a process that is shutting down would bend its slope."""
    started = time.monotonic()
    with path.open("w", buffering=1) as file:
        while not ended.wait(period) and (seconds := time.monotonic() - started) < limit - 1:
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    print(json.dumps({"seconds": round(seconds, 1), **sample(process)}), file=file)


def trend(samples):
    hours = [each["seconds"] / 3600 for each in samples]
    result = {"role": samples[0]["role"], "pid": samples[0]["pid"], "samples": len(samples)}
    # A level is the median of a tenth of the samples, as buffers come and go with each update.
    tenth = math.ceil(len(samples) / 10)
    for name in ("pss_mb", "rss_mb", "anonymous_mb", "threads", "descriptors"):
        values = [each[name] for each in samples]
        result[name] = {
            "start": statistics.median_low(values[:tenth]),
            "end": statistics.median_low(values[-tenth:]),
            "peak": max(values),
        }
        if name.endswith("_mb"):
            result[name]["per_hour"] = round(statistics.linear_regression(hours, values).slope, 1)
    return result


def rows_after(path, seconds):
    rows = map(json.loads, path.read_text().splitlines())
    return [row for row in rows if row["seconds"] >= seconds]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "preset", nargs="?", default=str(Path(__file__).with_name("starpilot_level_nature.yaml"))
    )
    parser.add_argument("--minutes", type=float, default=120)
    parser.add_argument("--warm-up", type=float, default=5, help="minutes left out of the slopes")
    parser.add_argument("--every", type=float, default=5, help="seconds between samples")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path(time.strftime("runs/soak-%Y%m%d-%H%M%S")))
    own = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments = parser.parse_args(sys.argv[1:own])
    if 60 * (arguments.minutes - arguments.warm_up) < 4 * arguments.every:
        parser.error("too few samples would follow the warm-up: lower --warm-up or --every")
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists: change --out")
    arguments.train = [f"--steps={STEPS_OUT_OF_REACH}", *sys.argv[own + 1 :]]
    arguments.limit, arguments.goal = 60 * arguments.minutes, math.inf
    return arguments


def main():
    arguments, ended = parse_arguments(), threading.Event()
    samples, folder = arguments.out / "samples.jsonl", arguments.out / "run"
    arguments.out.mkdir(parents=True)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        sampling = thread.submit(keep_sampling, samples, arguments.every, arguments.limit, ended)
        try:
            run = learning.run(arguments, arguments.seed, folder)
        finally:
            ended.set()
    sampling.result()

    by_process = defaultdict(list)
    for each in rows_after(samples, 60 * arguments.warm_up):
        by_process[each["pid"]].append(each)
    for history in by_process.values():
        if len(history) > 1:
            print(json.dumps(trend(history)))
    updates = rows_after(folder / "metrics.jsonl", 60 * arguments.warm_up)
    returns = [row["mean_return"] for row in updates if row["mean_return"] is not None]
    result = {
        "ran_to_the_end": run["launch_to_exit_seconds"] >= arguments.limit,
        "minutes": round(run["launch_to_exit_seconds"] / 60, 1),
        "warm_up_minutes": arguments.warm_up,
        **{name: run[name] for name in ("steps", "steps_per_second", "final_return")},
        "lowest_return_after_warm_up": min(returns, default=None),
        "out": str(arguments.out),
    }
    print(json.dumps(result))
    return result["ran_to_the_end"]


if __name__ == "__main__":
    sys.exit(not main())
