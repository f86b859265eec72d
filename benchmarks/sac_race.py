"""Times untuned SAC on HalfCheetah, from launch until four training episodes average a goal.

    python benchmarks/sac_race.py [--seeds 1 2 3] [--goal 4400] [--limit SECONDS]

To time another version, such as the release, clone it as FOLDER/headrace and put FOLDER on
PYTHONPATH. Each line printed is JSON, one for each seed. It needs the extra `mujoco`.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from harness import training

from headrace.runs.folder import read_rows

EPISODES = 4
STEPS = 100_000
"""These are at most 100 episodes, so `mean_return` is the mean of all episodes so far."""


def recent_return(metrics):
    """Returns the mean of the last four episodes, or of more if several ended in one update."""
    rows = [row for row in read_rows(metrics) if row["episodes"]]
    totals = {0: 0} | {row["episodes"]: row["episodes"] * row["mean_return"] for row in rows}
    last = max(totals)
    if last < EPISODES:
        return None
    first = max(count for count in totals if count <= last - EPISODES)
    return (totals[last] - totals[first]) / (last - first)


def race(seed, goal, limit):
    command = [sys.executable, "-P", "-m", "headrace.cli", "train", "--env=HalfCheetah-v5"]
    command += ["--set=algorithm=sac", f"--steps={STEPS}", f"--seed={seed}"]
    launched, returns, seconds = time.monotonic(), [], None
    with (
        tempfile.TemporaryDirectory() as folder,
        training(*command, f"--out={folder}/run") as process,
    ):
        while seconds is None and process.poll() is None and time.monotonic() - launched < limit:
            time.sleep(2)
            if (mean := recent_return(Path(folder, "run/metrics.jsonl"))) is not None:
                returns.append(round(mean))
                seconds = round(time.monotonic() - launched) if mean >= goal else None
    return {"seed": seed, "seconds_to_goal": seconds, "best_return": max(returns, default=None)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--goal", type=float, default=4400)
    parser.add_argument("--limit", type=float, default=600, help="seconds for each run")
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        print(json.dumps(race(seed, arguments.goal, arguments.limit)), flush=True)


if __name__ == "__main__":
    main()
