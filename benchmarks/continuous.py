"""Trains an agent with its defaults on continuous control, and plays 20 greedy episodes.

    python benchmarks/continuous.py RUNS [TASK...] [--algorithm td3:Td3] [--seeds 1 2 3]

Runs that RUNS already holds are not repeated. LunarLander needs box2d, and HalfCheetah mujoco.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STEPS = {"Pendulum-v1": 20_000, "LunarLanderContinuous-v3": 150_000, "HalfCheetah-v5": 100_000}
OVERSHOOT = 100
"""A run ends with the update that passes its limit, and the budget must hold."""


def headrace(*arguments):
    command = [sys.executable, "-m", "headrace.cli", *map(str, arguments)]
    options = {"cwd": ROOT / "examples", "stdout": subprocess.PIPE, "timeout": 5400}
    return subprocess.run(command, check=True, **options).stdout


def train_and_play(task, algorithm, seed, runs):
    folder = runs.resolve() / f"{task}-{algorithm.partition(':')[0]}-{seed}"
    if not (folder / "summary.json").exists():
        headrace(
            *("train", f"--env={task}", f"--steps={STEPS[task] - OVERSHOOT}", f"--seed={seed}"),
            *(f"--set=algorithm={algorithm}", f"--out={folder}"),
        )
    summary = json.loads((folder / "summary.json").read_text())
    played = json.loads(headrace("eval", folder, "--episodes=20", "--json"))
    facts = {key: summary[key] for key in ("steps", "seconds", "reason")}
    return {"run": folder.name, **facts, "greedy_return": played["mean_return"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", type=Path)
    parser.add_argument("tasks", nargs="*", default=list(STEPS), metavar="TASK")
    parser.add_argument("--algorithm", default="sac")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        for task in arguments.tasks:
            result = train_and_play(task, arguments.algorithm, seed, arguments.runs)
            print(json.dumps(result), flush=True)
