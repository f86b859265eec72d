"""What `learner.fixed_lag` costs: steps a second beside those of a free run, in turns.

    python benchmarks/fixed_lag.py [--rounds 3]

The runs of each lag have one seed, so their checkpoints must be equal too.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

LEVEL = str(Path(__file__).with_name("starpilot_level_nature.yaml"))
STEPS = {"cartpole": 30_000, LEVEL: 12_000}
LAGS = ("null", "1", "0")


def train(preset, lag):
    """Steps a second, and the last policy."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        command = [sys.executable, "-P", "-m", "headrace.cli", "train", preset, f"--out={folder}"]
        command += [f"--steps={STEPS[preset]}", f"--set=learner.fixed_lag={lag}"]
        subprocess.run(command, check=True, capture_output=True, timeout=600)
        summary = json.loads((folder / "summary.json").read_text())
        policy = (folder / summary["checkpoint"] / "policy.safetensors").read_bytes()
    return summary["steps_per_second"], policy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    for preset in STEPS:
        speeds, policies = defaultdict(list), defaultdict(set)
        for lag in LAGS * rounds:
            speed, policy = train(preset, lag)
            speeds[lag].append(round(speed))
            policies[lag].add(policy)
        for lag in LAGS:
            ratio = statistics.median(speeds[lag]) / statistics.median(speeds["null"])
            row = {"preset": preset, "lag": lag, "speeds": speeds[lag], "ratio": round(ratio, 2)}
            print(json.dumps(row | {"distinct_policies": len(policies[lag])}), flush=True)
