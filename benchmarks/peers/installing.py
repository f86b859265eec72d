"""Installs each peer with pip, in a virtual environment of its own."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ENVIRONMENTS = ROOT / ".cache/peers"
_SHARED = ["procgen-mirror==0.10.7", "numpy==1.26.4"]
_MUJOCO = ["gymnasium[mujoco]==1.4.0", "mujoco==4.2.0"]
_PACKAGES = {
    "sb3": ["stable-baselines3==2.9.2", *_MUJOCO, *_SHARED],
    "sbx": ["sbx-rl==0.28.0", "stable-baselines3==2.9.2", *_MUJOCO],
    "rsl-rl": ["rsl-rl-lib==6.1.0", "gymnasium==1.4.0"],
    "sample-factory": ["sample-factory==2.1.1", "gymnasium==0.29.1", *_SHARED],
    # A newer pyarrow cannot be imported beside NumPy 1, which Procgen needs.
    "rllib": ["ray[rllib]==2.61.0", "gymnasium==1.2.2", "pyarrow==23.0.1", *_SHARED],
}


def python_of(peer):
    return ENVIRONMENTS / peer / "bin/python"


def requirements(peer):
    """With the torch that Headrace is developed with."""
    constraints = (ROOT / "constraints.txt").read_text().splitlines()
    return [*(line for line in constraints if line.startswith("torch==")), *_PACKAGES[peer]]


def install(peer):
    wanted, receipt = requirements(peer), ENVIRONMENTS / peer / "installed.txt"
    if receipt.exists() and receipt.read_text().split() == wanted:
        return
    print(f"Installing {' '.join(wanted)}", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "venv", "--clear", ENVIRONMENTS / peer], check=True)
    subprocess.run([python_of(peer), "-m", "pip", "install", "-q", *wanted], check=True)
    receipt.write_text("\n".join(wanted))
