"""Headrace, a bare loop and five other trainers, in turn on the same cores.

    python benchmarks/peers/compare.py                 # every work
    python benchmarks/peers/compare.py swing swing-wide sac cartpole
    python benchmarks/peers/compare.py nature --systems headrace sb3
    python benchmarks/peers/compare.py --report

Each peer is installed in an environment of its own, which takes Python 3.11. Each run has loopback
only, which takes Linux, `unshare` and `ip`. Runs that the results file holds are not repeated.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import installing
import results
import tables
from measuring import RunError, measure_learning, measure_speed
from systems import HERE, SYSTEMS
from works import WORKS


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("works", nargs="*", metavar="WORK", help=f"{', '.join(WORKS)}; all by default")
    add("--systems", nargs="+", choices=SYSTEMS, metavar="SYSTEM", help=", ".join(SYSTEMS))
    add("--rounds", type=int, default=3, help="of the works that measure speed (%(default)s)")
    add("--seconds", type=float, help="the measured window; by default each work's own")
    add("--warm-up", type=float, help="seconds after the first update; by default each work's own")
    add("--seeds", type=int, help="of the works that measure learning; by default each work's own")
    add(
        "--cutoff",
        type=float,
        default=1.25,
        help="in `level`, stop peers at this multiple of Headrace's slowest time (%(default)s)",
    )
    add("--limit", type=float, default=300, help="seconds for any one run (%(default)s)")
    add("--results", type=Path, default=installing.ENVIRONMENTS / "results.jsonl", metavar="FILE")
    add("--report", action="store_true", help="run nothing: print the results file as tables")
    arguments = parser.parse_args()
    if unknown := set(arguments.works) - set(WORKS):
        parser.error(f"unknown work {unknown.pop()!r}: choose from {', '.join(WORKS)}")
    if arguments.seconds is not None and arguments.seconds <= 0:
        parser.error("--seconds must be more than 0")
    if arguments.report and not results.read(arguments.results):
        parser.error(f"{arguments.results} holds no results")
    return arguments


def runs_to_do(name, arguments):
    """Pairs of a seed, which is also the round's number, and a system."""
    work = WORKS[name]
    allowed = work.systems + work.on_request
    systems = [system for system in arguments.systems or work.systems if system in allowed]
    count = arguments.rounds if work.goal is None else arguments.seeds or work.seeds
    runs = [(seed, system) for seed in range(1, count + 1) for system in systems]
    if work.cuts_off_peers:
        runs.sort(key=lambda run: SYSTEMS[run[1]].is_peer)
    rows = results.read(arguments.results)
    done = {(row["seed"], row["system"]) for row in rows if row["work"] == name}
    return [run for run in runs if run not in done]


def measure(name, system, recipe, seed, arguments):
    work, limit = WORKS[name], arguments.limit
    if work.goal is None:
        seconds = arguments.seconds or work.seconds
        warm_up = work.warm_up if arguments.warm_up is None else arguments.warm_up
        return measure_speed(system, work, recipe, seed, limit, warm_up, seconds)
    ours = results.by_system(results.read(arguments.results), name).get("headrace")
    if work.cuts_off_peers and system.is_peer and ours:
        limit = min(limit, arguments.cutoff * max(row["seconds"] for row in ours))
    return measure_learning(system, work, recipe, seed, limit)


def run_work(name, runs, arguments):
    """Returns how many runs failed. A later command tries them again."""
    command = [sys.executable, HERE / "recipe.py", WORKS[name].source, *WORKS[name].assignments]
    recipe, failures = json.loads(subprocess.check_output(command)), 0
    matrix_rate = float(subprocess.check_output([sys.executable, HERE / "arithmetic.py"]))
    for seed, system_name in runs:
        system, row = SYSTEMS[system_name], {"work": name, "system": system_name, "seed": seed}
        try:
            row |= measure(name, system, recipe, seed, arguments)
        except RunError as error:
            print(f"Failed: {json.dumps(row)}\n{error}", file=sys.stderr)
            failures += 1
            continue
        if row["flops_per_step"]:
            share = row["steps_per_second"] * row["flops_per_step"] / matrix_rate
            row |= {"matrix_rate": round(matrix_rate), "share_of_limit": round(share, 5)}
        print(json.dumps(row), file=sys.stderr)
        context = {
            "cores": len(os.sched_getaffinity(0)),
            "requirements": installing.requirements(system.program) if system.is_peer else None,
            "recipe": recipe,
        }
        results.append(arguments.results, row | context)
    return failures


def run_all(arguments):
    plans = {name: runs_to_do(name, arguments) for name in arguments.works or WORKS}
    systems = {SYSTEMS[system] for runs in plans.values() for _, system in runs}
    for peer in sorted({system.program for system in systems if system.is_peer}):
        installing.install(peer)
    return sum(run_work(name, runs, arguments) for name, runs in plans.items() if runs)


def main():
    arguments = parse_arguments()
    paths = (str(HERE.parent), os.environ.get("PYTHONPATH"))  # all systems import pendulums.py
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the run is ended too
    try:
        failures = 0 if arguments.report else run_all(arguments)
    except KeyboardInterrupt:
        return 130
    rows = results.read(arguments.results)
    rows = [row for row in rows if row["work"] in (arguments.works or WORKS)]
    print(tables.markdown(rows))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
