"""Trains each small task on three seeds, and draws the learning curves in docs/.

    python benchmarks/curves.py tasks RUNS        # runs that RUNS already holds are not repeated
    python benchmarks/curves.py starpilot RUN...  # StarPilot and FruitBot, beside the published PPO

Drawing needs matplotlib.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import yaml
from matplotlib import pyplot
from matplotlib.ticker import EngFormatter

ROOT = Path(__file__).resolve().parent.parent
SEEDS = (1, 2, 3)
IMPALA, NO_MEMORY = "--set=algorithm=impala", "--set=network.memory=none"
ACROBOT = ["--env=Acrobot-v1", "--set=target_return=-100"]
TASKS = {
    "CartPole": (
        475,
        {"PPO": ["cartpole"], "IMPALA": ["cartpole", IMPALA], "DQN": ["cartpole-dqn"]},
    ),
    "Acrobot": (-100, {"PPO": ACROBOT, "IMPALA": [*ACROBOT, IMPALA], "DQN": ["acrobot-dqn.yaml"]}),
    "Pendulum": (-250, {"PPO": ["pendulum"]}),
    "Recall": (0.95, {"LSTM": ["recall.yaml"], "MLP": ["recall.yaml", NO_MEMORY]}),
    "Courier": (9, {"PPO": ["courier.yaml"]}),
}
# The mean of three seeds on easy, all levels, from the logs of openai/train-procgen.
PUBLISHED = {
    "procgen:starpilot": {100e3: 2.2, 300e3: 3.4, 500e3: 4.9, 1e6: 9.0},
    "procgen:fruitbot": {100e3: -2.6, 300e3: -0.5, 500e3: 1.2, 1e6: 10.9},
}


def curve(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return list(
        zip(
            *((r["steps"], r["mean_return"]) for r in rows if r["mean_return"] is not None),
            strict=True,
        )
    )


def label(axes, title):
    axes.set(title=title, xlabel="steps", ylabel="mean return of 100 episodes")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)


def headrace(*arguments):
    command = [sys.executable, "-m", "headrace.cli", *arguments]
    options = {"cwd": ROOT / "examples", "stdout": subprocess.PIPE, "timeout": 900}
    return subprocess.run(command, check=True, **options).stdout


def train_and_report(arguments, seed, folder):
    if not (folder / "summary.json").exists():
        headrace("train", *arguments, f"--seed={seed}", f"--out={folder}")
    summary = json.loads((folder / "summary.json").read_text())
    result = {key: summary[key] for key in ("steps", "mean_return", "reason")}
    if "DQN" in folder.name:  # its training return includes random actions
        greedy = json.loads(headrace("eval", folder, "--episodes=100", "--json"))
        result["greedy_return"] = greedy["mean_return"]
    print(json.dumps({"run": folder.name, **result}), flush=True)


def tasks(runs):
    figure, grid = pyplot.subplots(2, 3, figsize=(12, 6.5), layout="constrained")
    grid[-1, -1].remove()
    for axes, (task, (goal, variants)) in zip(grid.flat, TASKS.items(), strict=False):
        for number, (variant, arguments) in enumerate(variants.items()):
            for seed in SEEDS:
                folder = runs.resolve() / f"{task}-{variant}-{seed}"
                train_and_report(arguments, seed, folder)
                name = variant if seed == SEEDS[0] else None
                axes.plot(*curve(folder), color=f"C{number}", linewidth=1, label=name)
        axes.axhline(goal, color="grey", linestyle=":", label="goal")
        label(axes, task)
    figure.savefig(ROOT / "docs/learning.png", dpi=80)


def starpilot(folders):
    games = {game: [] for game in PUBLISHED}
    for folder in folders:
        config = yaml.safe_load((folder / "config.yaml").read_text())
        games[config["env"]["id"]].append((f"Headrace, seed {config['seed']}", curve(folder)))
    games = {game: runs for game, runs in games.items() if runs}
    figure = pyplot.figure(figsize=(5.5 * len(games), 3.8), layout="constrained")
    for place, (game, runs) in enumerate(games.items(), start=1):
        axes = figure.add_subplot(1, len(games), place)
        for name, points in runs:
            axes.plot(*points, linewidth=1.2, label=name)
        axes.plot(*zip(*PUBLISHED[game].items(), strict=True), "ko--", label="published PPO")
        label(axes, f"{game}, easy, all levels")
    figure.savefig(ROOT / "docs/starpilot.png", dpi=85)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("figure", choices=["tasks", "starpilot"])
    parser.add_argument("folders", type=Path, nargs="+")
    arguments = parser.parse_args()
    tasks(arguments.folders[0]) if arguments.figure == "tasks" else starpilot(arguments.folders)
