"""One run of one system, measured from outside by the same method for all."""

import tempfile
import time
from pathlib import Path

from arithmetic import flops_per_step
from isolation import isolated, total_pss_bytes
from updates import Updates

_POLL_SECONDS = 0.02
_PSS_SECONDS = 2.0
"""Reading PSS walks the page tables, which takes milliseconds for each gigabyte."""


class RunError(Exception):
    pass


def measure_speed(system, work, recipe, seed, limit, warm_up, seconds):
    finishes = work.must_learn and system.program == "headrace"

    def is_enough(updates):
        return not finishes and updates.window(warm_up, seconds)

    updates, watched, peak_pss = _watch(system, work, recipe, seed, limit, is_enough)
    if finishes and watched >= limit:
        raise RunError(f"It did not finish in {limit:g} s. Raise --limit.")
    if not (steady := updates.window(warm_up, 0 if finishes else seconds)):
        raise RunError(f"It stopped after {len(updates)} updates, too soon to be measured.")
    first, last = steady[0], steady[-1]
    return {
        "steps_per_second": round((last.steps - first.steps) / (last.seconds - first.seconds), 1),
        "peak_pss_mib": round(peak_pss / 2**20),
        "first_update_seconds": round(updates[0].seconds, 2),
        "window_seconds": round(last.seconds - first.seconds, 2),
        "window_updates": len(steady) - 1,
        "window_steps": last.steps - first.steps,
        "final_return": last.mean_return if finishes else None,
        "flops_per_step": flops_per_step(recipe | updates.own_settings),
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
        "steps_per_second": round(last.steps / last.seconds, 1),
        "flops_per_step": flops_per_step(recipe | updates.own_settings),
    }


def _watch(system, work, recipe, seed, limit, is_enough):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command, output, reports = system.prepare(work, recipe, seed, folder)
        updates, errors = Updates(reports, recipe.get("steps_per_update")), folder / "errors.txt"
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
    if system.is_peer:
        _check_size(updates.parameters, recipe)
    return updates, seconds, peak_pss


def _check_size(theirs, recipe):
    """Headrace's SAC may have more parameters than a peer's, for its norms and its outputs."""
    ours = recipe["parameters"]
    if not (0.7 * ours <= theirs <= ours if recipe["type"] == "sac" else theirs == ours):
        raise RunError(f"It has {theirs} parameters, and Headrace has {ours}.")
