"""Headrace's own environment, inference and update in one loop, with nothing between them.

    python benchmarks/peers/bare_loop.py FILE.yaml [--set KEY=VALUE]...

It has every core, and prints a line of JSON after each update until it is ended.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

from headrace.actor.rollout import TrainingRollout
from headrace.agents.factory import make_policy
from headrace.agents.local_inference import LocalInference
from headrace.agents.trajectories import to_device
from headrace.core.machine import reuse_freed_memory, usable_cores
from headrace.core.stopping import Stop
from headrace.core.vitals import ACTOR_ACTIVITIES, TimeSplit
from headrace.envs.factory import make_envs
from headrace.experiment.resolution import resolve
from headrace.experiment.sources import gather
from headrace.learner.model import Model
from headrace.learner.placement import Placement
from headrace.learner.ranks import Ranks
from headrace.runs.progress import Counters

CPU = torch.device("cpu")


def main(source, assignments):
    reuse_freed_memory(1 << 30)
    torch.set_num_threads(usable_cores())
    experiment, spaces = resolve(gather(source, {}, assignments))
    job, counters = experiment.job(spaces, Path()), Counters()
    spec, count = job.spec, job.spec.actor.envs
    if count != job.trajectories or not spec.env.id.startswith("procgen:"):
        raise SystemExit("The loop takes Procgen, which never truncates, and one unroll a batch.")
    model = Model(job, Ranks(Placement(), CPU, Stop(), 60), CPU, Stop())
    inference = LocalInference(make_policy(spec, CPU).requires_grad_(False))
    envs = make_envs(spec.env, spec.spaces, count, 0)
    rollout = TrainingRollout(
        spec, envs, {"": inference}, 0, 0, "bare", TimeSplit(ACTOR_ACTIVITIES)
    )
    while True:
        inference.load(model.policy.state_dict(), counters.updates)
        while not len(rollout):
            rollout.step()
        each = [trajectory.fields for trajectory in rollout.take().trajectories]
        join = {name: np.concatenate if name.startswith("final_") else np.stack for name in each[0]}
        batch = to_device({k: join[k]([fields[k] for fields in each]) for k in join}, spec, CPU)
        model.update(batch, [count], counters)
        counters.steps += job.algorithm.batch_steps
        counters.updates += 1
        print(json.dumps({"steps": counters.steps}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    main(arguments.source, arguments.set)
