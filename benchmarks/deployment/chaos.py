"""Trains CartPole from the two-node overlay while its parts are killed, frozen and cut off.

Run images.py first. Needs root, kubectl and openssl, and takes some minutes.

CartPole would be solved before the third fault. So the run learns slowly, and has no target until
the faults are over; then the learner is evicted, and resumes with the target.

Each image runs under bubblewrap in a network namespace of its own, with the commands, variables,
mounts and restart policies that Kustomize renders. "Back" runs from the kill, or from the end of
the freeze or partition, until the victim's trajectories flow again or an update has data on both
ranks.
"""

import argparse
import collections
import itertools
import json
import re
import statistics
import time
from pathlib import Path

from checks import add_work_option, check, copy_with_secrets, fresh_folder, load_yaml
from faults import Faults
from plans import from_kubernetes
from stack import deployed

TARGET = 475
LARGE_FAULTS = [
    ("kill_rank", "learner-1"),
    ("kill_shard", "replay-0"),
    ("cut_shard", "replay-1"),
    ("kill_rank", "learner-0"),
    ("cut_rank", "learner-1"),
    ("cut_actor", "actor-0"),
    ("freeze_actor_long", "actor-1"),
]


def schedule(actor_faults, actors):
    """The actors' faults, with the large ones spread among them."""
    kinds = itertools.cycle(["kill_actor"] * len(actors) + ["freeze_actor"] * len(actors))
    small = list(itertools.islice(zip(kinds, itertools.cycle(actors)), actor_faults))
    for index, large in enumerate(LARGE_FAULTS):
        yield large
        start, end = (len(small) * each // len(LARGE_FAULTS) for each in (index, index + 1))
        yield from small[start:end]


def inflict(stack, faults, kind, victim):
    began = time.monotonic()
    wait_for_recovery = getattr(faults, kind)(victim)
    over = time.monotonic()
    wait_for_recovery()
    recovery = time.monotonic() - over
    stack.wait_for_an_update()
    times = [began, *(each for each in stack.update_times if each > began)]
    pause = max(later - earlier for earlier, later in itertools.pairwise(times))
    now = stack.updates()[-1]
    print(
        f"      {kind} {victim}: back in {recovery:.1f} s, longest pause {pause:.1f} s, "
        f"return {now.get('mean_return') or 0:.0f}",
        flush=True,
    )
    return recovery, pause


def show(timings):
    print("\n| fault | times | back, median s | back, worst s | longest pause in updates, s |")
    print("|---|---|---|---|---|")
    for kind, pairs in sorted(timings.items()):
        recoveries, pauses = zip(*pairs, strict=True)
        figures = (statistics.median(recoveries), max(recoveries), max(pauses))
        print(f"| {kind} | {len(pairs)} | {' | '.join(f'{each:.1f}' for each in figures)} |")
    print()


def check_memory(stack):
    for name, container in stack.containers.items():
        pages = [Path(f"/proc/{each.pid}/status").read_text() for each in container.processes()]
        peak = sum(int(re.search(r"VmHWM:\s+(\d+)", page)[1]) << 10 for page in pages)
        limit = container.spec.memory_limit
        check(peak < limit, f"{name} peaked at {peak >> 20} of {limit >> 20} MiB in this life")


def check_ledger(shard, samples):
    def is_balanced(table):
        held = table["queued"] + table["out_with_readers"]
        return table["accepted"] == table["delivered"] + held + sum(table["dropped"].values())

    wrong, last = list(itertools.filterfalse(is_balanced, samples)), samples[-1]
    terms = {key: last[key] for key in ("delivered", "queued", "out_with_readers", "dropped")}
    claim = f"{shard} balanced in all {len(samples):,} samples; at the end {last['accepted']:,}"
    check(last["accepted"] and not wrong, f"{claim} = {terms}", wrong[:3])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_work_option(parser)
    parser.add_argument("--actor-faults", type=int, default=50)
    options = parser.parse_args()
    folder = fresh_folder(options.work / "chaos")
    overlay = copy_with_secrets(folder) / "kubernetes/overlays/cpu-two-nodes"
    plan = from_kubernetes(overlay, options.work / "images", folder)
    file = plan.specs["learner-0"].read_only["/config"] / "experiment.yaml"
    (settings,) = load_yaml(file.read_text())
    algorithm = {"optimizer": "adam", "learning_rate": 2e-4}
    settings |= {"steps": 10**8, "target_return": None, "algorithm": algorithm}
    settings["learner"]["timeout_seconds"] = 15  # so that a partition outlasts it
    file.write_text(json.dumps(settings))

    with deployed(plan, folder) as stack:
        started, timings = time.monotonic(), collections.defaultdict(list)
        stack.start(*plan.specs)
        faults, learners = Faults(stack), stack.named("learner")
        stack.wait_for_an_update(600)
        stack.wait_until_healthy(*plan.specs)
        for kind, victim in schedule(options.actor_faults, stack.named("actor")):
            timings[kind].append(inflict(stack, faults, kind, victim))
        show(timings)
        print("      restarts:", {name: len(each.exits) for name, each in stack.containers.items()})
        check_memory(stack)

        evicted = time.monotonic()
        stack.stop(*learners)
        took, steps = time.monotonic() - evicted, stack.updates()[-1]["steps"]
        check(
            (stack.run_folder / f"checkpoints/{steps:012}").is_dir(),
            f"SIGTERM saves the last update, at step {steps:,}, in {took:.1f} s",
        )
        file.write_text(json.dumps(settings | {"target_return": TARGET}))
        stack.start(*learners)
        stack.check_target(TARGET)
        first = next(each for each in stack.updates() if (each.get("mean_return") or 0) >= TARGET)
        print(f"      it first reached {TARGET} at step {first['steps']:,}")
        for shard, ledger in faults.ledgers.items():
            check_ledger(shard, ledger.samples())
        exits = stack.stop(*stack.named("actor"), *stack.named("replay"))
        check(not any(exits), "SIGTERM ends actors and shards within their grace periods", exits)
        stack.check_nothing_runs()
        print(f"      {time.monotonic() - started:.0f} s in all")


if __name__ == "__main__":
    main()
