"""Trains games untuned, and scores what they learnt.

    python benchmarks/games.py RUNS [spread|connect-four|tic-tac-toe|two-policies...] [--seeds 1 2]

Runs that RUNS already holds are not repeated. It needs the `pettingzoo` extra.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from harness import started
from zoo import headrace, rows_of

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

GAMES = 400


def train(folder, seed, *arguments):
    if not (folder / "summary.json").exists():
        headrace("train", *arguments, f"--seed={seed}", f"--out={folder}")


def play(folder, *flags):
    return json.loads(headrace("eval", folder, f"--episodes={GAMES}", "--json", *flags))


def tally(result):
    return [result[kind] for kind in ("wins", "draws", "losses")]


def spread(folder, seed):
    train(folder, seed, "simple-spread")
    rows = [row for row in rows_of(folder) if row["episodes"] >= 100]
    first = next((row["steps"] for row in rows if row["mean_return"] >= -20), None)
    chance = play(folder, "--opening=25")["mean_return"]
    return {"first_at_-20": first, "greedy_return": play(folder)["mean_return"], "random": chance}


def connect_four(folder, seed):
    train(folder, seed, "connect-four", "--set=checkpoint={every_updates: 100, keep: 10}")
    earlier = sorted(folder.glob("checkpoints/0*"))[:-1]
    against = {int(path.name): tally(play(folder, f"--against={path}")) for path in earlier}
    return {"rating": rows_of(folder)[-1]["rating"], "random": tally(play(folder)), **against}


def tic_tac_toe(folder, seed):
    from tictactoe import as_chooser, chances_to_lose

    from headrace.api import load_policy

    train(folder, seed, "--env=pettingzoo:pettingzoo.classic.tictactoe_v3", "--steps=300000")
    first, second = chances_to_lose(as_chooser(load_policy(folder)))
    return {"loses_as_first": first, "loses_as_second": second, "random": tally(play(folder))}


def two_policies(folder, seed):
    """The launcher is killed after a third of the run."""
    flags = ["--env=pettingzoo:mpe2.simple_speaker_listener_v4", "--steps=300000", f"--seed={seed}"]
    flags += ["--set=checkpoint.every_updates=30", f"--out={folder}"]
    if not folder.exists():
        command = (sys.executable, "-m", "headrace.cli", "train", *flags)
        with started(*command, stdout=subprocess.DEVNULL) as run:
            while run.poll() is None and len(rows_of(folder)) < 100:
                time.sleep(0.5)
            for process in (*run.children(recursive=True), run):
                process.kill()
        headrace("train", "--resume", f"--out={folder}")
    undone = (folder / "metrics-undone.jsonl").read_text().count("\n")
    chance = play(folder, "--opening=25")["mean_return"]
    return {"updates_lost": undone, "greedy_return": play(folder)["mean_return"], "random": chance}


def main():
    tasks = (spread, connect_four, tic_tac_toe, two_policies)
    by_name = {task.__name__.replace("_", "-"): task for task in tasks}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", type=lambda text: Path(text).resolve())
    parser.add_argument("tasks", nargs="*", metavar="TASK")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - by_name.keys():
        parser.error(f"{min(unknown)!r} is none of {', '.join(by_name)}")
    for name in arguments.tasks or by_name:
        for seed in arguments.seeds:
            folder = arguments.runs / f"{name}-{seed}"
            print(json.dumps({"run": folder.name, **by_name[name](folder, seed)}), flush=True)


if __name__ == "__main__":
    main()
