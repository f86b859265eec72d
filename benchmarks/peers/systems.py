"""How each system is launched, and where it reports its updates."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from installing import python_of

HERE = Path(__file__).resolve().parent
_FP32 = ("--set", "network.precision=fp32")


@dataclass(frozen=True)
class System:
    label: str
    program: str
    """`headrace`, `bare`, or the peer's name."""
    flags: tuple[str, ...] = ()

    @property
    def is_peer(self):
        return self.program not in ("headrace", "bare")

    def prepare(self, work, recipe, seed, folder):
        """The command, the file for its standard output, and the file in which it reports."""
        output = folder / "output.txt"
        settings = [part for text in work.assignments for part in ("--set", text)]
        if self.program == "headrace":
            source = work.own_source or work.source
            train = [sys.executable, "-P", "-m", "headrace.cli", "train", source, *settings]
            command = [*train, *self.flags, "--seed", seed, "--out", folder / "run"]
            return command, output, folder / "run/metrics.jsonl"
        reports = folder / "reports.jsonl"
        if self.program == "bare":
            command = [sys.executable, HERE / "bare_loop.py", work.source, *settings, *self.flags]
            return command, reports, reports
        run = {"seed": seed, "reports": str(reports), "cores": len(os.sched_getaffinity(0))}
        script = HERE / f"train_{self.program.replace('-', '_')}.py"
        command = [python_of(self.program), script, json.dumps(recipe | run), *self.flags]
        return command, output, reports


SYSTEMS = {
    "headrace": System("Headrace", "headrace"),
    "headrace-fp32": System("Headrace, fp32", "headrace", _FP32),
    "bare": System("Bare loop", "bare"),
    "bare-fp32": System("Bare loop, fp32", "bare", _FP32),
    "sb3": System("Stable-Baselines3", "sb3"),
    "sbx": System("SBX", "sbx"),
    "sbx-relu": System("SBX, with ReLU", "sbx", ("--relu",)),
    "rsl-rl": System("rsl_rl", "rsl-rl"),
    "sample-factory": System("Sample Factory", "sample-factory"),
    "sample-factory-serial": System("Sample Factory, serial", "sample-factory", ("--serial",)),
    "rllib": System("RLlib IMPALA", "rllib"),
    "rllib-threaded": System("RLlib IMPALA, threaded", "rllib", ("--threaded",)),
    "rllib-ppo": System("RLlib PPO", "rllib", ("--ppo", "--threaded")),
}
