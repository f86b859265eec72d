"""What hindsight replay and demonstrations gain for untuned SAC, on Gymnasium-Robotics.

    python benchmarks/goals.py hindsight [--seeds 1 2 3] [--systems headrace sb3]
    python benchmarks/goals.py demonstrations RUNS [--seeds 1 2 3] [--set KEY=VALUE]

`hindsight` times FetchReach from launch until 38 of the last 40 training episodes end at the goal,
beside Stable-Baselines3 with HER, which it installs as peers/compare.py does.

`demonstrations` counts the steps until 45 of 50 greedy episodes reach the goal of a sparse point
maze, with and without 20 episodes of a scripted controller. Runs in RUNS are not repeated.

It needs gymnasium-robotics 1.4.2, whose Fetch tasks do not load with MuJoCo 4.2 and do with 3.3.7.
Install them in a folder, and put that on PYTHONPATH, where all systems find them:

    pip install --no-deps --target FOLDER gymnasium-robotics==1.4.2 mujoco==3.3.7 pettingzoo \\
        etils absl-py importlib_resources zipp
"""

import argparse
import csv
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from harness import training
from peers import installing
from zoo import HERE, headrace, lines_of

FETCH, FETCH_EPISODE_STEPS, FETCH_STEPS = "FetchReach-v4", 50, 20_000
RECENT, FETCH_SUCCESSES = 40, 38
MAZE, MAZE_STEPS = "PointMaze_UMaze-v3", 30_000
MAZE_MAP = [[1] * 5, [1, "g", 0, 0, 1], [1, 1, 1, 0, 1], [1, "r", 0, 0, 1], [1] * 5]
"""Episodes start in the cell `r` at one end of the U, and the goal is in `g` at the other."""
MAZE_ARGS = {"maze_map": MAZE_MAP, "continuing_task": False}
DEMONSTRATIONS = 20
_HEADRACE = (sys.executable, "-m", "headrace.cli")


def time_to_success(system, seed, settings, limit):
    with tempfile.TemporaryDirectory() as name:
        log, run = Path(name, "episodes.txt"), Path(name, "run")
        log.touch()
        command = [installing.python_of("sb3"), "goal_tasks.py", FETCH, seed, log]
        if system == "headrace":
            wrapper = {"type": "goal_tasks:LogSuccess", "args": {"path": str(log)}}
            settings = ["algorithm=sac", f"env.wrappers={json.dumps([wrapper])}", *settings]
            command = [*_HEADRACE, "train", f"--env=goal_tasks:{FETCH}", f"--steps={FETCH_STEPS}"]
            command += [f"--seed={seed}", f"--out={run}", *(f"--set={each}" for each in settings)]
        launched, result = time.monotonic(), None
        with training(*command, cwd=HERE) as process:
            while not result and process.poll() is None:
                time.sleep(0.25)
                result = first_success(log, launched)
                if time.monotonic() - launched > limit:
                    break
        steps = log.read_text().count("\n") * FETCH_EPISODE_STEPS
        if result and system == "headrace":
            played = headrace("eval", run, "--checkpoint=last", "--episodes=40", "--json")
            result["greedy_success"] = json.loads(played)["info"]["is_success"]
    return {"system": system, "seed": seed, **(result or {"not_by_steps": steps})}


def first_success(log, launched):
    episodes = [line.split() for line in log.read_text().split("\n")[:-1]]
    for count in range(RECENT, len(episodes) + 1):
        if sum(int(success) for _, success in episodes[count - RECENT : count]) >= FETCH_SUCCESSES:
            seconds = float(episodes[count - 1][0]) - launched
            return {"seconds": round(seconds, 1), "steps": count * FETCH_EPISODE_STEPS}
    return None


def compare_hindsight(arguments):
    if "sb3" in arguments.systems:
        installing.install("sb3")
    for seed in arguments.seeds:
        for system in arguments.systems:
            result = time_to_success(system, seed, arguments.set, arguments.limit)
            print(json.dumps(result), flush=True)


def steer(maze, position, velocity, goal):
    """Returns a PD controller's force, towards the next cell on the shortest way to the goal."""
    here, there = (tuple(maze.cell_xy_to_rowcol(each)) for each in (position, goal))
    towards, frontier = {there: None}, [there]
    for row, column in frontier:
        for cell in ((row + 1, column), (row - 1, column), (row, column + 1), (row, column - 1)):
            if cell not in towards and maze.maze_map[cell[0]][cell[1]] != 1:
                towards[cell] = (row, column)
                frontier.append(cell)
    target = goal if towards[here] in (None, there) else maze.cell_rowcol_to_xy(towards[here])
    return (10 * (target - position) - velocity).clip(-1, 1)


def record_controller(path, seed):
    """Writes the controller's episodes as a CSV file, and returns the settings that read it."""
    import goal_tasks

    env = goal_tasks.gymnasium.make(MAZE, **MAZE_ARGS)
    spaces = env.observation_space.items()
    observations = [f"{key}_{i}" for key, space in spaces for i in range(space.shape[0])]
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["episode", *observations, "x_force", "y_force", "reward", "done"])
        for episode in range(DEMONSTRATIONS):
            seen, _ = env.reset(seed=1000 * seed + episode)
            terminated = truncated = False
            while not (terminated or truncated):
                values = [value for key, _ in spaces for value in seen[key]]
                position, velocity = seen["observation"].reshape(2, 2)
                action = steer(env.unwrapped.maze, position, velocity, seen["desired_goal"])
                seen, reward, terminated, truncated, _ = env.step(action)
                table.writerow([episode, *values, *action, reward, int(terminated)])
    columns = {"observations": observations, "actions": ["x_force", "y_force"], "reward": "reward"}
    return {"path": str(path), "episode": "episode", "terminated": "done", **columns}


def steps_to_success(folder, seed, settings, limit):
    """Returns the steps of the first evaluation that succeeded, or None. A return is 1 or 0."""
    evaluation = {"every_steps": 500, "episodes": 50, "target_return": 0.9}
    settings = ["algorithm=sac", f"env.args={MAZE_ARGS}", f"eval={evaluation}", *settings]
    if not (folder / "summary.json").exists():
        options = (f"--env=goal_tasks:{MAZE}", f"--steps={limit}", f"--seed={seed}")
        headrace("train", *options, f"--out={folder}", *(f"--set={each}" for each in settings))
    rows = lines_of(folder / "evaluations.jsonl")
    return next((row["steps"] for row in rows if row["mean_return"] >= 0.9), None)


def compare_demonstrations(arguments):
    arguments.runs.mkdir(parents=True, exist_ok=True)
    steps = {"with": [], "without": []}
    for seed in arguments.seeds:
        recording = record_controller(arguments.runs / f"controller-{seed}.csv", seed)
        for arm, own in (("with", [f"demonstrations={json.dumps(recording)}"]), ("without", [])):
            folder = arguments.runs / f"{arm}-{seed}"
            found = steps_to_success(folder, seed, own + arguments.set, arguments.steps)
            print(json.dumps({"run": folder.name, "steps": found}), flush=True)
            steps[arm].append(found or arguments.steps)  # which is a lower bound
    medians = {arm: statistics.median(each) for arm, each in steps.items()}
    print(json.dumps(medians | {"ratio": round(medians["with"] / medians["without"], 2)}))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = parser.add_subparsers(required=True)
    hindsight, demonstrations = map(parts.add_parser, ("hindsight", "demonstrations"))
    systems = ["headrace", "sb3"]
    hindsight.add_argument("--systems", nargs="+", choices=systems, default=systems)
    hindsight.add_argument("--limit", type=float, default=600, help="seconds for each run")
    demonstrations.add_argument("--steps", type=int, default=MAZE_STEPS, help="for each run")
    demonstrations.add_argument("runs", type=lambda text: Path(text).resolve())
    for part, run in ((hindsight, compare_hindsight), (demonstrations, compare_demonstrations)):
        part.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
        part.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
        part.set_defaults(run=run)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
