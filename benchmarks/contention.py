"""Steps a second on one StarPilot level beside a busy process, as a share of its speed alone.

    python benchmarks/contention.py [--rounds 3] [--baseline CHECKOUT] [-- FLAGS OF train]

With --baseline, another checkout of Headrace takes its turn in each round.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import started

ROOT = Path(__file__).resolve().parent.parent
LEVEL = str(ROOT / "benchmarks/starpilot_level_nature.yaml")


def measure(checkout, is_contended, seconds, flags):
    """From the end of the first update to the end of the last, so the tuner's trials count."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder = Path(scratch, "run")
        Path(scratch, "headrace").symlink_to(checkout.resolve())
        if is_contended:
            stack.enter_context(started(sys.executable, "-c", "while True: pass"))
        command = (sys.executable, "-P", "-m", "headrace.cli", "train", LEVEL, *flags)
        options = {"env": os.environ | {"PYTHONPATH": scratch}, "stdout": subprocess.DEVNULL}
        run = stack.enter_context(started(*command, f"--out={folder}", **options))
        with contextlib.suppress(subprocess.TimeoutExpired):
            run.communicate(timeout=seconds)
        rows = read_lines(folder / "metrics.jsonl")
        run.terminate()
        run.wait(30)
        time.sleep(1)
        return {
            "steps_per_second": speed_of(rows),
            "threads": rows[-1].get("threads") if rows else None,
            "warnings": sorted({row["kind"] for row in read_lines(folder / "warnings.jsonl")}),
            "diagnosis": json.loads((folder / "summary.json").read_text())["diagnosis"],
        }


def speed_of(rows):
    if len(rows) < 2:  # a starved learner may never end its second update
        return 0
    steps, elapsed = (rows[-1][key] - rows[0][key] for key in ("steps", "seconds"))
    return round(steps / elapsed)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    checkouts = {"this": ROOT} | ({"baseline": arguments.baseline} if arguments.baseline else {})
    speeds = {}
    for _ in range(arguments.rounds):
        for case, is_contended in (("alone", False), ("beside a busy process", True)):
            for name, checkout in checkouts.items():
                result = measure(checkout, is_contended, arguments.seconds, arguments.flags)
                speeds.setdefault((name, case), []).append(result["steps_per_second"])
                print(json.dumps({"checkout": name, "case": case, **result}), flush=True)
    for (name, case), found in speeds.items():
        share = statistics.median(found) / statistics.median(speeds["this", "alone"])
        print(f"{name}, {case}: {statistics.median(found):,.0f} steps a second ({share:.0%})")


if __name__ == "__main__":
    main()
