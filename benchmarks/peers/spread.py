"""Agents' steps trained on in a second of simple_spread: Headrace and RLlib, in turn.

Both run PPO with two networks of 64 by 64, batches of 3,072 steps, and 4 epochs of minibatches of
256. Each has loopback only, as in compare.py.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import installing
from isolation import isolated

_WARM_UP = 2
_HEADRACE = (sys.executable, "-m", "headrace.cli", "train", "simple-spread", "--out={folder}/run")
_HEADRACE += ("--set=algorithm.batch_steps=3072", "--set=algorithm.optimizer=adam")
_RLLIB = (installing.python_of("rllib"), Path(__file__).with_name("spread_rllib.py"))
SYSTEMS = {
    "headrace, 1 actor": _HEADRACE,
    "headrace, 2 actors": (*_HEADRACE, "--actors=2"),
    "rllib, 1 runner of 16": (*_RLLIB, 1, 16),
    "rllib, 2 runners of 8": (*_RLLIB, 2, 8),
}


def measure(command, seconds):
    """From when an update is first seen here to when a later one is."""
    with tempfile.TemporaryDirectory() as name, (Path(name) / "output").open("w") as output:
        words = [str(word).replace("{folder}", name) for word in command]
        seen = {}
        with isolated(words, seconds + 180, name, stdout=output, stderr=output) as parent:
            while len(seen) <= _WARM_UP or time.monotonic() - [*seen.values()][_WARM_UP] < seconds:
                if parent.poll() is not None:
                    raise SystemExit(Path(output.name).read_text()[-3000:])
                path = next(Path(name).glob("run/metrics.jsonl"), Path(output.name))
                rows = [row for row in path.read_text().split("\n")[:-1] if row.startswith('{"st')]
                if rows:
                    seen.setdefault(json.loads(rows[-1])["steps"], time.monotonic())
                time.sleep(0.05)
    (first, started), *_, (last, ended) = list(seen.items())[_WARM_UP:]
    return round((last - first) / (ended - started))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=15)
    arguments = parser.parse_args()
    installing.install("rllib")
    games = ("pettingzoo==1.28.0", "mpe2==1.2.0", "numpy==1.26.4")
    subprocess.run([_RLLIB[0], "-m", "pip", "install", "-q", *games], check=True)
    for _ in range(arguments.rounds):
        rates = {name: measure(command, arguments.seconds) for name, command in SYSTEMS.items()}
        print(json.dumps(rates), flush=True)


if __name__ == "__main__":
    main()
