"""An actor's path from the environment through the codec, and a learner's model, in one process."""

import contextlib
import copy
from pathlib import Path
from types import SimpleNamespace

import torch

from headrace.actor.rollout import TrainingRollout
from headrace.actor.sender import spread_episodes
from headrace.agents.actor_critic import Predictor
from headrace.agents.local_inference import LocalInference
from headrace.core.codec import Codec, signature_of
from headrace.core.stopping import Stop
from headrace.core.vitals import ACTOR_ACTIVITIES, TimeSplit
from headrace.envs.factory import make_envs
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


class Watched(LocalInference):
    """Keeps what the policy saw at each step, but not when it was only asked for a value."""

    def __init__(self, policy, seen):
        super().__init__(policy)
        self.version = 1
        self.seen = seen

    def act(self, observations, state, greedy):
        if not greedy:
            self.seen.append(copy.deepcopy(observations))
        return super().act(observations, state, greedy)


@contextlib.contextmanager
def rolling(spec, policies, seed=0, **options):
    """`policies` is as `LocalPolicies`, or a dict with an inference for each policy."""
    with contextlib.closing(
        make_envs(spec.env, spec.spaces, spec.actor.envs, seed, **options)
    ) as envs:
        yield TrainingRollout(
            spec, envs, policies, 0, seed, "an-actor", TimeSplit(ACTOR_ACTIVITIES)
        )


def play(spec, policy, unrolls, seed=0, **options):
    """Its trajectories, unroll by unroll; their priorities; and what the policy saw at each step.

    `finals` has, for each step, the last observations of the episodes that it ended.
    """
    played = SimpleNamespace(trajectories=[], priorities=[], seen=[], finals=[])
    inference = Watched(policy, played.seen)
    torch.manual_seed(seed)
    with rolling(spec, {"": inference}, seed, **options) as rollout:
        for _ in range(unrolls * spec.actor.unroll):
            played.finals.append(copy.deepcopy(rollout.step().rows[""].outcomes.last_observations))
            if len(rollout):
                spread_episodes(experience := rollout.take())
                played.trajectories += [each.fields for each in experience.trajectories]
                played.priorities += [each.priority for each in experience.trajectories]
    policy.train()
    return played


def through_codec(trajectories):
    codec = Codec(signature_of(trajectories[0]))
    payloads = [codec.encode(codec.arrays(trajectory)) for trajectory in trajectories]
    data, lengths = codec.decode([codec.parse(payload, 10**9) for payload in payloads])
    return SimpleNamespace(data=data, lengths=lengths)


def as_batch(spec, trajectories, device=CPU):
    kept = Validator(spec, 100).validate(through_codec(trajectories))
    return make_rank_batch(kept, spec, device).trajectories


def predict_all(model, batch):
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
