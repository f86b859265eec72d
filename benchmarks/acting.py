"""Central inference through a kill of its role, an actor's memory, and the gain from overlap.

    python benchmarks/acting.py [central] [overlap]

Each line printed is JSON. The exit status is 1 if a run with central inference missed its goal.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import rss_mb, started

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parent / "examples"
GOALS = {HERE / "starpilot_level_nature.yaml": 8, EXAMPLES / "recall.yaml": 0.95}
LIMIT_SECONDS = 1800
UNROLL = 16


def train(folder, source, *settings):
    command = [sys.executable, "-P", "-m", "headrace.cli", "train", source, "--seed=1"]
    variables = os.environ | {"PYTHONPATH": f"{HERE}:{EXAMPLES}"}
    flags = ["--out", folder, *(f"--set={text}" for text in settings)]
    return started(*command, *flags, stdout=subprocess.DEVNULL, env=variables)


def rows_after(launcher, folder, steps):
    """Waits until the run has trained on that many steps, and returns its metrics."""
    metrics, end = Path(folder, "metrics.jsonl"), time.monotonic() + LIMIT_SECONDS
    while time.monotonic() < end and launcher.poll() is None:
        lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
        if lines and json.loads(lines[-1])["steps"] >= steps:
            return [*map(json.loads, lines)]
        time.sleep(0.2)
    raise RuntimeError(f"The run did not reach {steps:,} steps.")


def role(launcher, name):
    return next(child for child in launcher.children() if name in child.cmdline()[:6])


def stop(launcher):
    launcher.terminate()
    launcher.wait(30)


def central(source, goal):
    with tempfile.TemporaryDirectory() as folder, train(folder, source) as launcher:
        rows_after(launcher, folder, 10_000)
        local = rss_mb(role(launcher, "actor"))
        stop(launcher)
    settings = ("actor.inference=central", f"target_return={goal}")
    with tempfile.TemporaryDirectory() as folder, train(folder, source, *settings) as launcher:
        killed_at = rows_after(launcher, folder, 10_000)[-1]["steps"]
        actor, server = role(launcher, "actor"), role(launcher, "inference")
        sizes = {"local": local, "central": rss_mb(actor), "inference_role": rss_mb(server)}
        server.kill()
        rows_after(launcher, folder, 2 * killed_at)
        is_same_actor = role(launcher, "actor") == actor
        status = launcher.wait(LIMIT_SECONDS)
        summary = json.loads(Path(folder, "summary.json").read_text())
    result = {
        "run": Path(source).name,
        "killed_at": killed_at,
        "actor_lived_on": is_same_actor,
        **{name: summary[name] for name in ("steps", "mean_return")},
        "rss_mb": {name: round(size) for name, size in sizes.items()},
    }
    print(json.dumps(result), flush=True)
    return not status and is_same_actor and summary["mean_return"] >= goal


def rate(*settings):
    """The actor's: the table drops what the learner cannot take, and that counts too."""
    settings += ("replay.on_full=drop-oldest", f"actor.unroll={UNROLL}")
    with tempfile.TemporaryDirectory() as folder, train(folder, "cartpole", *settings) as launcher:
        first, *_, last = rows_after(launcher, folder, 50_000)[2:]
        stop(launcher)
    steps = last["steps"] - first["steps"] + UNROLL * (last["dropped"] - first["dropped"])
    return steps / (last["seconds"] - first["seconds"])


def overlap():
    """The policy is wide, so that choosing for all copies takes about as long as a slow step."""
    common = ["actor.envs=256", "network.hidden=1024", "target_return=null"]
    common += ["algorithm={epochs: 1, batch_steps: 4096}"]
    # Each half has processes of its own, so both ways have eight.
    ways = (["env.processes=8"], ["env.processes=4", "actor.overlap=true"])
    for name in ("CartPole-v1", "waiting_env:WaitingCartPole-v0"):
        rates = [rate(*common, f"env.id={name}", *way) for way in ways]
        result = {"env": name, "steps_per_second": [*map(round, rates)]}
        print(json.dumps(result | {"ratio": round(rates[1] / rates[0], 2)}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["central", "overlap"])
    parts = parser.parse_args().parts
    if unknown := set(parts) - {"central", "overlap"}:
        parser.error(f"unknown part {unknown.pop()!r}")
    if "overlap" in parts:
        overlap()
    results = [central(*pair) for pair in GOALS.items() if "central" in parts]
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
