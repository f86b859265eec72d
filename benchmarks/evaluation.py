"""What evaluation during training costs, and whether `best` survives a collapse.

    python benchmarks/evaluation.py [cost] [collapse]

Each line printed is JSON.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS = 300_000
# The rate rises a thousandfold, most of the way in the last third.
RUINOUS = "algorithm={optimizer: adam, learning_rate: {start: 3e-4, end: 0.3, shape: exponential}}"


def headrace(*arguments):
    command = [sys.executable, "-P", "-m", "headrace.cli", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, timeout=1800).stdout


def train(folder, seed, steps, *settings):
    flags = [f"--set={text}" for text in ("target_return=null", *settings)]
    headrace("train", "cartpole", f"--steps={steps}", f"--seed={seed}", f"--out={folder}", *flags)
    return json.loads(Path(folder, "summary.json").read_text())


def cost(seed):
    rates = []
    for setting in ("eval={}", f"eval={{every_steps: {STEPS // 10}, episodes: 10}}"):
        with tempfile.TemporaryDirectory() as folder:
            rates.append(train(folder, seed, STEPS, setting)["steps_per_second"])
    yield {"steps_per_second": [*map(round, rates)], "ratio": round(rates[1] / rates[0], 3)}


def collapse(seed):
    for setting in ("eval={}", f"eval.every_steps={STEPS // 20}"):
        with tempfile.TemporaryDirectory() as folder:
            train(folder, seed, STEPS, RUINOUS, setting)
            rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
            result = {"setting": setting, "peak": max(row["mean_return"] or 0 for row in rows)}
            for which in ("best", "last"):
                played = headrace("eval", folder, "--checkpoint", which, "--episodes=50", "--json")
                result[which] = json.loads(played)["mean_return"]
        yield result


def main():
    parts = {"cost": cost, "collapse": collapse}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}")
    for name in arguments.parts:
        for seed in arguments.seeds:
            for result in parts[name](seed):
                print(json.dumps({"part": name, "seed": seed, **result}), flush=True)


if __name__ == "__main__":
    main()
