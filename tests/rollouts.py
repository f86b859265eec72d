"""An actor's path from the environment through the codec, and a learner's model, in one process."""

import contextlib
import copy
import itertools
from pathlib import Path
from types import SimpleNamespace

import torch

from headrace.actor.rollout import roll_out
from headrace.actor.unroll import Recorder
from headrace.agents.actor_critic import Predictor
from headrace.agents.fields import extra_fields
from headrace.agents.local_inference import LocalInference
from headrace.agents.runner import PolicyRunner
from headrace.core.codec import Codec, signature_of
from headrace.core.stopping import Stop
from headrace.core.vitals import ACTOR_ACTIVITIES, TimeSplit
from headrace.envs.registry import make_env
from headrace.experiment.resolution import resolve
from headrace.experiment.sources import gather
from headrace.learner.batches import Validator, make_rank_batch
from headrace.learner.model import Model
from headrace.learner.placement import Placement
from headrace.learner.ranks import Ranks
from headrace.nets.tensors import pack_state
from headrace.runs.progress import Counters

CPU = torch.device("cpu")
torch.set_num_threads(1)  # a second thread only spins, on a core that another process needs


def make_job(env_id, *assignments, folder=Path(), resume=False):
    experiment, spaces = resolve(gather(None, {"env.id": env_id}, assignments))
    return experiment.job(spaces, folder, resume)


def make_model(job, device=CPU, ranks=None):
    return Model(job, ranks or Ranks(Placement(), device, Stop(), 60), device, Stop())


def play(spec, policy, unrolls, seed=0):
    """Its trajectories, unroll by unroll; their priorities; and what the policy saw at each step.

    `finals` has, for each step, the last observations of the episodes that it truncated.
    """
    played = SimpleNamespace(trajectories=[], priorities=[], seen=[], finals=[])
    inference = LocalInference(policy)
    inference.version = 1
    briefing = inference.brief(spec.actor.envs, ticket=0)
    runner = PolicyRunner(inference, spec, spec.actor.envs, briefing.exploration)
    torch.manual_seed(seed)
    with contextlib.closing(make_env(spec.env, spec.actor.envs, seed)) as env:
        recorder = Watching(spec, played.seen)
        steps = roll_out(env, runner, recorder, TimeSplit(ACTOR_ACTIVITIES))
        for step, unroll in itertools.islice(steps, unrolls * spec.actor.unroll):
            played.finals.append(copy.deepcopy(step.final_observations))
            if unroll:
                played.trajectories += copy.deepcopy(list(unroll.trajectories()))
                played.priorities += unroll.priorities.tolist()
    policy.train()
    return played


class Watching(Recorder):
    def __init__(self, spec, seen):
        super().__init__(spec, "an-actor", spec.actor.envs, extra_fields(spec))
        self.seen = seen

    def prepare(self, observations, state):
        self.seen.append(copy.deepcopy(observations))
        super().prepare(observations, state)


def through_codec(trajectories):
    codec = Codec(signature_of(trajectories[0]))
    payloads = [codec.encode(codec.arrays(trajectory)) for trajectory in trajectories]
    data, lengths = codec.decode([codec.parse(payload, 10**9) for payload in payloads])
    return SimpleNamespace(data=data, lengths=lengths)


def as_batch(spec, trajectories, device=CPU):
    kept = Validator(spec, 100).validate(through_codec(trajectories))
    return make_rank_batch(kept, spec, device).trajectories


def review(model, batch):
    return Predictor(model.policy, model.context_for(batch, Counters())).evaluate(batch)


def update(model, job, trajectories, counters=None):
    batch = as_batch(job.spec, trajectories, model.device)
    return model.update(batch, [len(batch)], counters or Counters())


def scramble(module, seed, deviation=0.3):
    torch.manual_seed(seed)
    for weight in module.parameters():
        weight.data.normal_(0, deviation)


def flat_weights(module):
    """Bytes are left out: those of extra state vary in number."""
    tensors = [t for t in pack_state(module.state_dict()).values() if t.dtype != torch.uint8]
    return torch.cat([tensor.flatten().double().cpu() for tensor in tensors]).nan_to_num(0, 0, 0)


SMALL = ("actor.envs=2", "actor.unroll=8", "algorithm={batch_steps: 32, minibatch_steps: 32}")


def counting(unroll, *settings):
    """The value of an observation is 100 x its episode + its step."""
    own = ("network=toy_parts:PassThrough", "actor.envs=1", f"actor.unroll={unroll}")
    job = make_job("toy_envs:Counting-v0", *own, "algorithm.gamma=0.5", *settings)
    model = make_model(job)
    model.policy.value_head.weight.data.zero_()[0, -3:-1] = torch.tensor([100.0, 1.0])
    return job, model, play(job.spec, model.policy, 8 // unroll).trajectories


def cartpole(*settings):
    job = make_job("CartPole-v1", *SMALL, *settings)
    model = make_model(job)
    return job, model, play(job.spec, model.policy, 2).trajectories
