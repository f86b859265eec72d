"""One run of one system, measured from outside by the same method for all."""

import tempfile
import time
from pathlib import Path

from isolation import isolated, total_pss_bytes
from updates import Updates

_POLL_SECONDS = 0.02
_PSS_SECONDS = 2.0
"""Reading PSS walks the page tables, which takes milliseconds for each gigabyte."""


class RunError(Exception):
    pass


def measure_speed(system, work, recipe, seed, limit, warm_up, seconds):
    def window(updates):
        return updates.window(warm_up, seconds)

    updates, _, peak_pss = _watch(system, work, recipe, seed, limit, window)
    if not (steady := window(updates)):
        raise RunError(f"It stopped after {len(updates)} updates, too soon to be measured.")
    first, last = steady[0], steady[-1]
    return {
        "steps_per_second": round((last.steps - first.steps) / (last.seconds - first.seconds), 1),
        "peak_pss_mib": round(peak_pss / 2**20),
        "first_update_seconds": round(updates[0].seconds, 2),
        "window_seconds": round(last.seconds - first.seconds, 2),
        "window_updates": len(steady) - 1,
        "window_steps": last.steps - first.steps,
    }


def measure_learning(system, work, recipe, seed, limit):
    """If the goal is not reached, `seconds` is how long the run was watched."""

    def arrival(updates):
        return updates.first_to_reach(work.goal)

    updates, watched, _ = _watch(system, work, recipe, seed, limit, arrival)
    reached = arrival(updates)
    last = reached or updates[-1]
    return {
        "reached": bool(reached),
        "seconds": round(last.seconds if reached else watched, 2),
        "steps": last.steps,
        "mean_return": last.mean_return,
    }


def _watch(system, work, recipe, seed, limit, is_enough):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command, output, reports = system.prepare(work, recipe, seed, folder)
        updates, errors = Updates(reports), folder / "errors.txt"
        with output.open("w") as stdout, errors.open("w") as stderr:
            launched, next_sample, peak_pss = time.monotonic(), 0.0, 0
            with isolated(command, limit, folder, stdout=stdout, stderr=stderr) as parent:
                while True:
                    status, known = parent.poll(), len(updates)
                    seconds = time.monotonic() - launched
                    updates.read(seconds)
                    done = len(updates) > known and is_enough(updates)
                    if done or status is not None or seconds >= limit:
                        break
                    if work.goal is None and seconds >= next_sample:
                        peak_pss = max(peak_pss, total_pss_bytes(parent))
                        next_sample = seconds + _PSS_SECONDS
                    time.sleep(_POLL_SECONDS)
        if status or not updates:
            ending = f"exit status {status}" if status else f"no update in {seconds:.0f} s"
            raise RunError(f"{errors.read_text(errors='replace')[-4000:]}\nIt ended with {ending}.")
    if system.is_peer and updates.parameters != recipe["parameters"]:
        raise RunError(f"It has {updates.parameters} parameters, not {recipe['parameters']}.")
    return updates, seconds, peak_pss
