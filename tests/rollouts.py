"""An actor's path from the environment through the codec, and a learner's model, in one process."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from headrace.actor.appraising import Appraiser
from headrace.actor.unroll import Recorder
from headrace.agents.runner import PolicyRunner
from headrace.agents.trajectories import to_device
from headrace.core.codec import Codec, signature_of
from headrace.core.stopping import Stop
from headrace.envs.registry import make_env
from headrace.experiment.resolution import resolve
from headrace.experiment.sources import gather
from headrace.learner.data.validator import Validator
from headrace.learner.distributed.placement import Placement
from headrace.learner.distributed.ranks import Ranks
from headrace.learner.model import Model
from headrace.runs.progress import Counters

CPU = torch.device("cpu")
torch.set_num_threads(1)  # a second thread only spins, on a core that another process needs


def make_job(env_id, *assignments, folder=Path(), resume=False):
    experiment, spaces = resolve(gather(None, {"env.id": env_id}, assignments))
    return experiment.job(spaces, folder, resume)


def make_model(job, device=CPU, ranks=None):
    return Model(job, ranks or Ranks(Placement(), device, Stop(), 60), device, Stop())


def play(spec, network, unrolls, seed=0):
    """Trajectories, unroll by unroll, and what the network saw at each step."""
    count, trajectories, seen = spec.actor.envs, [], []
    env, runner = make_env(spec.env, count, seed), PolicyRunner(network, spec, count)
    recorder = Recorder(spec, "an-actor")
    appraiser = Appraiser(spec, runner) if spec.sends_values else None
    torch.manual_seed(seed)
    runner.observe(env.reset(), np.ones(count, bool))
    for _ in range(unrolls * spec.actor.unroll):
        recorder.prepare(runner)
        seen.append({name: array.copy() for name, array in runner.observations.items()})
        actions, log_probs = runner.act()
        step = env.step(actions)
        unroll = recorder.record(actions, log_probs, 1, step)
        if appraiser:
            appraiser.note(step, unroll)
        if unroll:
            trajectories += [{k: v.copy() for k, v in t.items()} for t in unroll.trajectories()]
        runner.observe(step.observations, step.terminated | step.truncated)
    env.close()
    network.train()
    return trajectories, seen


def through_codec(trajectories):
    codec = Codec(signature_of(trajectories[0]))
    payloads = [codec.encode(codec.arrays(trajectory)) for trajectory in trajectories]
    data, lengths = codec.decode([codec.parse(payload, 10**9) for payload in payloads])
    return SimpleNamespace(data=data, lengths=lengths)


def as_batch(spec, trajectories, device=CPU):
    return to_device(Validator(spec, 100).validate(through_codec(trajectories)), spec, device)


def update(model, job, trajectories, counters=None):
    batch = as_batch(job.spec, trajectories, model.network.device)
    return model.update(batch, [len(batch)], counters or Counters())


def flat_weights(module):
    return torch.cat([tensor.flatten().double().cpu() for tensor in module.state_dict().values()])
