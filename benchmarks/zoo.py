"""Trains each task untuned, and writes the manual's table and curves.

    python benchmarks/zoo.py RUNS [TASK...] [--seeds 1 2 3] [--jobs 2] [--write]

A TASK is any part of a row's name. Stop it at any time: started again, it resumes the runs that
were cut short and repeats none. `--write` puts what RUNS holds into zoo.jsonl, where the results of
other runs stay, and makes the table and curves in docs/ from that.

It needs box2d, mujoco, minigrid, minatar and matplotlib.
"""

import argparse
import concurrent.futures
import json
import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
DOCS = HERE.parent / "docs"
RESULTS = HERE / "zoo.jsonl"
EPISODES = 20
CURVE_POINTS = 40
LONGEST_SECONDS = 4 * 3600


class Task(NamedTuple):
    env: str
    algorithm: str
    steps: int
    published: str
    """By RL Zoo (Raffin, 2020), or for MinAtar by Young and Tian (2019)."""

    @property
    def title(self):
        return self.env.rpartition(":")[2]

    @property
    def name(self):
        return f"{self.title.replace('/', '-')}-{self.algorithm}-{self.steps // 1000}k"


TASKS = [
    Task("minigrid:MiniGrid-DoorKey-5x5-v0", "ppo", 100_000, "0.96"),
    Task("CartPole-v1", "dqn", 150_000, "500"),
    Task("MountainCar-v0", "dqn", 120_000, "-101"),
    Task("LunarLander-v3", "ppo", 500_000, "242 at 1M"),
    Task("LunarLander-v3", "ppo", 1_000_000, "242"),
    Task("Hopper-v5", "ppo", 1_000_000, "2,410"),
    Task("HalfCheetah-v5", "ppo", 1_000_000, "5,819"),
    Task("zoo_envs:MinAtar/Breakout-v1", "dqn", 1_000_000, "about 9"),
]


def headrace(*arguments):
    command = [sys.executable, "-m", "headrace.cli", *map(str, arguments)]
    options = {"cwd": HERE, "stdout": subprocess.PIPE, "timeout": LONGEST_SECONDS}
    return subprocess.run(command, check=True, **options).stdout


def rows_of(folder):
    path = folder / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def train_and_play(task, seed, folder):
    if not (folder / "played.json").exists():
        if any(folder.glob("checkpoints/0*")):
            headrace("train", "--resume", f"--out={folder}")
        else:
            (folder / "metrics.jsonl").unlink(missing_ok=True)  # of a run that saved nothing
            headrace(
                *("train", f"--env={task.env}", f"--set=algorithm={task.algorithm}"),
                *(f"--steps={task.steps}", f"--seed={seed}", f"--out={folder}"),
            )
        if rows_of(folder)[-1]["steps"] < task.steps:  # SIGTERM ends a run with status 0
            raise SystemExit(f"{folder} was stopped. Run this again to go on.")
        played = headrace("eval", folder, f"--episodes={EPISODES}", "--json")
        (folder / "played.json").write_bytes(played)
    print(json.dumps({"run": folder.name, "greedy_return": score_of(folder)}), flush=True)


def score_of(folder):
    return json.loads((folder / "played.json").read_text())["mean_return"]


def results_in(runs):
    """By the name of each finished run."""
    results = {}
    for played in runs.glob("*/played.json"):
        folder = played.parent
        rows = [row for row in rows_of(folder) if row["mean_return"] is not None]
        rows = rows[:: -max(1, len(rows) // CURVE_POINTS)][::-1]
        curve = [[row["steps"], round(row["mean_return"], 2)] for row in rows]
        results[folder.name] = {"run": folder.name, "score": score_of(folder), "curve": curve}
    return results


def of_task(results, task):
    return [results[name] for name in sorted(results) if name.rpartition("-")[0] == task.name]


def table(results):
    def number(value):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    lines = ["| task | agent | steps | median | each seed | published |", "|---" * 6 + "|"]
    for task in TASKS:
        scores = [run["score"] for run in of_task(results, task)]
        median = number(statistics.median(scores)) if scores else "not run"
        cells = (task.title, task.algorithm.upper(), f"{task.steps:,}", median)
        lines.append(f"| {' | '.join((*cells, '; '.join(map(number, scores)), task.published))} |")
    return "\n".join(lines)


def draw(results, path):
    from matplotlib import pyplot
    from matplotlib.ticker import EngFormatter

    results = {name: run for name, run in results.items() if run["curve"]}
    tasks = [task for task in TASKS if of_task(results, task)]
    columns = min(3, len(tasks))
    rows = -(-len(tasks) // columns)
    figure = pyplot.figure(figsize=(4 * columns, 3.2 * rows), layout="constrained")
    for place, task in enumerate(tasks, start=1):
        axes = figure.add_subplot(rows, columns, place)
        for run in of_task(results, task):
            (line,) = axes.plot(*zip(*run["curve"], strict=True))
            axes.plot(task.steps, run["score"], "o", color=line.get_color())
        published = re.search(r"-?[\d.]+", task.published.replace(",", ""))[0]
        axes.axhline(float(published), color="grey", linestyle=":")
        axes.set(title=f"{task.title}, {task.algorithm.upper()}", xlabel="steps", ylabel="return")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=80)


def write_manual(new):
    results = {run["run"]: run for run in map(json.loads, RESULTS.read_text().splitlines())} | new
    RESULTS.write_text("".join(json.dumps(results[name]) + "\n" for name in sorted(results)))
    page = DOCS / "benchmarks.md"
    before, rest = page.read_text().split("<!-- zoo -->\n")
    after = rest.split("<!-- /zoo -->")[1]
    page.write_text(f"{before}<!-- zoo -->\n{table(results)}\n<!-- /zoo -->{after}")
    draw(results, DOCS / "zoo.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", type=lambda text: Path(text).resolve())
    parser.add_argument("tasks", nargs="*", default=[""], metavar="TASK")
    parser.add_argument("--seeds", type=int, nargs="*", default=[1, 2, 3])
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.tasks if all(part not in t.name for t in TASKS)]:
        parser.error(f"no task has {unknown[0]!r} in its name: {[task.name for task in TASKS]}")
    pool = concurrent.futures.ThreadPoolExecutor(arguments.jobs)
    try:
        started = [
            pool.submit(train_and_play, task, seed, arguments.runs / f"{task.name}-{seed}")
            for task in TASKS
            if any(part in task.name for part in arguments.tasks)
            for seed in arguments.seeds
        ]
        for run in started:
            run.result()
    except KeyboardInterrupt:
        sys.exit("Stopped. Run this again to go on.")
    finally:
        pool.shutdown(cancel_futures=True)
    results = results_in(arguments.runs)
    print(table(results))
    if arguments.write:
        write_manual(results)


if __name__ == "__main__":
    main()
