"""How well a whole run feeds the GPU, against the same update on a batch that is already there.

    python benchmarks/gpu.py
    python benchmarks/gpu.py --task swing
    python benchmarks/gpu.py --updates 40 -- actor.count=8 learner.compile=true

Arguments after `--` are settings, laid over the task's: the `starpilot` preset, or swing.yaml
with its pendulums in tensors on the device. Prints a JSON object, and then one with what a CUDA
graph gains. With no GPU it runs the first part on the CPU, and says so.
"""

import argparse
import contextlib
import dataclasses
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import torch

from headrace.agents.trajectories import to_device
from headrace.api import train
from headrace.core.machine import reuse_freed_memory
from headrace.core.stopping import Stop
from headrace.experiment.resolution import resolve
from headrace.experiment.sources import gather
from headrace.learner.batches import HostBatch, placeholder
from headrace.learner.main import max_threads
from headrace.learner.model import Model
from headrace.learner.placement import Placement
from headrace.learner.ranks import Ranks
from headrace.nets.devices import choose_device, tune_convolutions
from headrace.runs.progress import Counters

WARM_UP = 3
"""Updates that are left out: they include compiling, and cuDNN's choice of kernels."""
SWING = str(Path(__file__).with_name("swing.yaml"))
ON_A_GPU = ["actor={count: 8, envs: 8, device: cuda, threads: 1}", "learner.prefetch=1"]


def rate_on_device(job, device, updates):
    reuse_freed_memory(1 << 30)
    torch.set_num_threads(max_threads(job, device))
    model, one = (
        Model(job, Ranks(Placement(), device, Stop(), 60), device, Stop()),
        placeholder(job.spec),
    )
    rows = HostBatch({k: v.repeat(job.trajectories, 0) for k, v in one.fixed.items()}, one.ragged)
    random = np.random.default_rng(0)
    for name in (*job.spec.spaces.images, "reward"):
        rows.fixed[name][:] = random.integers(0, 256, rows.fixed[name].shape, np.uint8)
    batch, ends = to_device(rows.fixed | rows.ragged, job.spec, device), []
    for _ in range(WARM_UP + updates):
        model.update(dataclasses.replace(batch), [len(batch)], Counters())  # waits for the device
        ends.append(time.monotonic())
    return updates * job.algorithm.batch_steps / (ends[-1] - ends[WARM_UP - 1])


def gain_of_a_graph(preset, device, updates):
    rates = []
    for is_on in (False, True):
        experiment, spaces = resolve(gather(preset, {"learner.cuda_graph": is_on}, []))
        rates.append(rate_on_device(experiment.job(spaces, Path()), device, updates))
    return rates[1] / rates[0]


def sample_utilization(device, metrics, done, samples):
    """The GPU's own figure, which includes the work of any actors on it."""
    identity = f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}"
    query = ["nvidia-smi", identity, "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    while not done.wait(0.25):
        if metrics.exists() and (updates := metrics.read_bytes().count(b"\n")):
            samples.append((updates, float(subprocess.check_output(query, timeout=10))))


def whole_run(experiment, device, updates):
    steps, samples, done = (
        (WARM_UP + updates) * experiment.algorithm.batch_steps,
        [],
        threading.Event(),
    )
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        config, metrics = Path(scratch, "run.yaml"), Path(scratch, "run/metrics.jsonl")
        config.write_text(experiment.to_yaml())
        if device.type == "cuda":
            watch = (device, metrics, done, samples)
            threading.Thread(target=sample_utilization, args=watch, daemon=True).start()
        try:
            train(config, {"steps": steps}, out=metrics.parent)
        finally:
            done.set()
        first, *rows = map(json.loads, metrics.read_text().splitlines()[WARM_UP - 1 :])
    seconds = rows[-1]["seconds"] - first["seconds"]
    busy = [percent for count, percent in samples if WARM_UP <= count < WARM_UP + updates]
    return {
        "steps_per_second": (rows[-1]["steps"] - first["steps"]) / seconds,
        "waiting_share": sum(row["time/waiting"] for row in rows) / seconds,
        "gpu_utilization": statistics.fmean(busy) / 100 if busy else None,
        "mean_return": rows[-1]["mean_return"],
        "policy_lag": statistics.fmean(row["policy_lag"] for row in rows),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", choices=["starpilot", "swing"], default="starpilot")
    parser.add_argument("--updates", type=int, default=20)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    arguments, device = parser.parse_args(), choose_device("auto", "device")
    tune_convolutions()
    if arguments.task == "swing":
        source, settings, graphed = SWING, [f"env.args.device={device}"], {"swing": SWING}
    else:
        source, settings = "starpilot", ON_A_GPU if device.type == "cuda" else []
        graphed = {preset: preset for preset in ("cartpole", "starpilot-fast", "starpilot")}
    settings = [*settings, *arguments.settings, "learner.count=1"]
    experiment, spaces = resolve(gather(source, {}, settings))
    result = whole_run(experiment, device, arguments.updates)
    limit = rate_on_device(experiment.job(spaces, Path()), device, arguments.updates)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    share = result["steps_per_second"] / limit
    result = {"device": name, **result, "on_device": limit, "share_of_on_device": share}
    print(json.dumps(result), flush=True)  # what follows may crash, or be cut off
    if device.type == "cuda":
        for title, each in graphed.items():
            gain = gain_of_a_graph(each, device, arguments.updates)
            print(json.dumps({"task": title, "gain_of_a_graph": gain}), flush=True)


if __name__ == "__main__":
    main()
