"""Trains the same tasks with this checkout and another, in turns, and compares speed and return.

    python benchmarks/beside_checkout.py OTHER_CHECKOUT [TASK]... [--rounds 3]

A task is a preset or a file. Round N uses seed N. Each line printed is JSON.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TASKS = {
    "CartPole": ["--env=CartPole-v1", "--steps=150000"],
    "StarPilot": [ROOT / "benchmarks/starpilot_level.yaml", "--steps=60000"],
    "simple-spread": ["simple-spread", "--steps=200000"],
}


def train(checkout, arguments, seed):
    """Steps a second from the second update on, and the last mean return."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "headrace").symlink_to(checkout.resolve())
        folder = Path(scratch, "run")
        command = [sys.executable, "-P", "-m", "headrace.cli", "train", *map(str, arguments)]
        command += [f"--seed={seed}", f"--out={folder}", "--set=target_return=null"]
        path = os.pathsep.join(filter(None, (scratch, os.environ.get("PYTHONPATH"))))
        options = {"env": os.environ | {"PYTHONPATH": path}, "stdout": subprocess.DEVNULL}
        subprocess.run(command, check=True, timeout=1800, **options)
        _, first, *_, last = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    speed = (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])
    return round(speed), round(last["mean_return"], 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for task in arguments.tasks:
        runs = {"this": [], "other": []}
        for seed in range(1, arguments.rounds + 1):
            turns = [("this", ROOT), ("other", arguments.other)]
            for name, checkout in turns if seed % 2 else reversed(turns):
                runs[name].append(train(checkout, TASKS.get(task, [task]), seed))
        this, other = (statistics.median(speed for speed, _ in own) for own in runs.values())
        print(json.dumps({"task": task, "ratio": round(this / other, 3), **runs}), flush=True)


if __name__ == "__main__":
    main()
