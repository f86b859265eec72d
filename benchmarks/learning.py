"""Runs `headrace train` on several seeds, and reports how it learnt and what memory it used.

    python benchmarks/learning.py cartpole --goal 475
    python benchmarks/learning.py starpilot-mini --goal 8 -- --set learner.prefetch=0

Arguments after `--` go to `headrace train`. Each line printed is JSON, one for each seed.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

SAMPLE_SECONDS = 0.25


def resident_megabytes(launcher):
    sizes = {}
    with contextlib.suppress(psutil.Error):
        sizes["launcher"] = launcher.memory_info().rss / 1e6
        for child in launcher.children():
            for role in {"replay", "learner", "actor"}.intersection(child.cmdline()):
                sizes[role] = max(sizes.get(role, 0), child.memory_info().rss / 1e6)
    return sizes


def peaks_by_update(samples, updates):
    """The peak RSS of each role's largest process, in five equal spans of the run's updates."""
    peaks = {}
    for update, sizes in samples:
        span = min(4, 5 * update // updates)
        for role, size in sizes.items():
            spans = peaks.setdefault(role, [0] * 5)
            spans[span] = max(spans[span], round(size))
    return peaks


def run(arguments, seed, folder):
    command = [sys.executable, "-m", "headrace.cli", "train", arguments.preset]
    command += ["--seed", str(seed), "--out", str(folder), *arguments.train]
    metrics, samples, launched = folder / "metrics.jsonl", [], time.monotonic()
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    try:
        while process.poll() is None and time.monotonic() - launched < arguments.limit:
            updates = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
            samples.append((updates, resident_megabytes(process)))
            time.sleep(SAMPLE_SECONDS)
    finally:
        if process.poll() is None:
            process.terminate()
        process.wait(15)
    seconds = time.monotonic() - launched
    rows = [json.loads(line) for line in metrics.read_text().splitlines()]
    summary = json.loads((folder / "summary.json").read_text())
    reached = [r for r in rows if r["episodes"] >= 100 and r["mean_return"] >= arguments.goal]
    later = [row["mean_return"] for row in rows[rows.index(reached[0]) :]] if reached else []
    return {
        "seed": seed,
        "launch_to_exit_seconds": round(seconds, 1),
        "steps": summary["steps"],
        "updates": summary["updates"],
        "stage": summary["stage"],
        "steps_to_goal": reached[0]["steps"] if reached else None,
        "final_return": summary["mean_return"],
        "lowest_return_after_goal": round(min(later), 2) if later else None,
        "steps_per_second": round(summary["steps_per_second"]),
        "mean_policy_lag": round(statistics.mean(row["policy_lag"] for row in rows), 2),
        "peak_rss_mb_by_fifth": peaks_by_update(samples, len(rows)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("preset")
    parser.add_argument("--goal", type=float, default=float("inf"), help="a mean return")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--limit", type=float, default=3600, help="seconds for each run")
    parser.add_argument("--keep", type=Path, help="keep the run folders here")
    own = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments = parser.parse_args(sys.argv[1:own])
    arguments.train = sys.argv[own + 1 :]
    with tempfile.TemporaryDirectory() as scratch:
        for seed in arguments.seeds:
            folder = Path(arguments.keep or scratch, f"seed-{seed}")
            print(json.dumps(run(arguments, seed, folder)), flush=True)


if __name__ == "__main__":
    main()
