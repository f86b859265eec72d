"""Trains each task untuned, and writes the manual's table and curves.

    python benchmarks/zoo.py RUNS [TASK...] [--seeds 1 2 3] [--jobs 2] [--write]

A TASK is any part of a row's name. Stop it at any time: started again, it resumes the runs that
were cut short and repeats none. `--write` puts what RUNS holds into docs/.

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
EPISODES = 20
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


def finished(runs, task):
    return sorted(path.parent for path in runs.glob(f"{task.name}-*/played.json"))


def table(runs):
    def number(value):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    lines = ["| task | agent | steps | median | each seed | published |", "|---" * 6 + "|"]
    for task in TASKS:
        scores = [score_of(folder) for folder in finished(runs, task)]
        median = number(statistics.median(scores)) if scores else "not run"
        cells = (task.title, task.algorithm.upper(), f"{task.steps:,}", median)
        lines.append(f"| {' | '.join((*cells, '; '.join(map(number, scores)), task.published))} |")
    return "\n".join(lines)


def draw(runs, path):
    from matplotlib import pyplot
    from matplotlib.ticker import EngFormatter

    tasks = [task for task in TASKS if finished(runs, task)]
    rows = -(-len(tasks) // 3)
    figure, grid = pyplot.subplots(rows, 3, figsize=(12, 3.2 * rows), layout="constrained")
    for axes in grid.flat[len(tasks) :]:
        axes.remove()
    for axes, task in zip(grid.flat, tasks, strict=False):
        for folder in finished(runs, task):
            known = [row for row in rows_of(folder) if row["mean_return"] is not None]
            (line,) = axes.plot(*([row[k] for row in known] for k in ("steps", "mean_return")))
            axes.plot(task.steps, score_of(folder), "o", color=line.get_color())
        published = re.search(r"-?[\d.]+", task.published.replace(",", ""))[0]
        axes.axhline(float(published), color="grey", linestyle=":")
        axes.set(title=f"{task.title}, {task.algorithm.upper()}", xlabel="steps", ylabel="return")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=80)


def write_manual(runs):
    page = DOCS / "benchmarks.md"
    before, rest = page.read_text().split("<!-- zoo -->\n")
    after = rest.split("<!-- /zoo -->")[1]
    page.write_text(f"{before}<!-- zoo -->\n{table(runs)}\n<!-- /zoo -->{after}")
    draw(runs, DOCS / "zoo.png")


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
    print(table(arguments.runs))
    if arguments.write:
        write_manual(arguments.runs)


if __name__ == "__main__":
    main()
