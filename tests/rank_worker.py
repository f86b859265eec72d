"""One rank that trains on fixed batches in several scenarios, and saves the weights of each."""

import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from rollouts import flat_weights, make_job, make_model, play, through_codec

from headrace.agents.factory import make_policy
from headrace.core.stopping import Stop
from headrace.learner.batches import Validator, make_rank_batch, placeholder
from headrace.learner.feeds import StragglerBarrier
from headrace.learner.placement import find_placement
from headrace.learner.ranks import Ranks
from headrace.nets.devices import choose_device
from headrace.runs.progress import Counters

BATCH, UPDATES = 8, 4
TWO_MINIBATCHES = "algorithm.minibatch_steps=32"
SCENARIOS = {
    "ppo": [],
    "kl-limit": ["algorithm={epochs: 8, max_kl: 0.002}"],
    "impala": ["algorithm=impala", TWO_MINIBATCHES],
    "lstm": ["network={memory: lstm, memory_size: 8}", TWO_MINIBATCHES],
    "muon": ["algorithm.optimizer=muon"],
    "starved": [],
    "nan-data": [],
    "value-alone": ["algorithm={type: 'toy_parts:Phasic', zeroes: true}"],
    "nan-gradient": ["algorithm={type: 'toy_parts:Poisoned', normalize_rewards: false}"],
}
# In these, the number of ranks matters: only the ranks of one run must agree.
DEPEND_ON_RANKS = {
    "empty-minibatches": ["network.memory=gru", "algorithm.minibatch_steps=8"],
    "ppg-starved": ["algorithm={type: ppg, phase_updates: 2, auxiliary_epochs: 1}"],
    "batch-norm": ["network=toy_parts:Normed"],
    "odd-state": ["network=toy_parts:Hoarder"],
    "sac-starved": ["env.id=Pendulum-v1", "algorithm.type=sac", "network.hidden=8"],
}
SCENARIOS |= DEPEND_ON_RANKS


def own_trajectories(scenario, batch, update, ranks):
    """Trouble strikes the last half of a batch, which is whole shares with 2 ranks and with 4."""
    if scenario.endswith("starved") and update in (1, 2):
        batch[BATCH // 2 :] = [None] * (BATCH // 2)
    elif scenario == "nan-data":
        batch[-1]["reward"][2] = np.nan
    elif scenario == "nan-gradient" and update == 1:
        batch[-1]["reward"][:] = 13
    size = BATCH // ranks.size
    return list(filter(None, batch[ranks.rank * size :][:size]))


def train(scenario, ranks, device):
    job = make_job(
        "CartPole-v1",
        *(f"actor={{envs: {BATCH}, unroll: 8}}", "network.normalize_observations=true"),
        *("algorithm={batch_steps: 64, minibatch_steps: 16, epochs: 1}", *SCENARIOS[scenario]),
    )
    spec, model, barrier = job.spec, make_model(job, device, ranks), StragglerBarrier(ranks, 1.0)
    played = play(spec, make_policy(spec, torch.device("cpu")), UPDATES).trajectories
    start, skipped = flat_weights(model.agent), 0
    ranks.vote()
    for update in range(UPDATES):
        own = own_trajectories(scenario, played[update * BATCH :][:BATCH], update, ranks)
        mine = (
            make_rank_batch(Validator(spec, 9).validate(through_codec(own)), spec, device)
            if own
            else None
        )
        share, sizes = barrier.wait(lambda _, mine=mine: mine)
        batch = (share or make_rank_batch(placeholder(spec), spec, device)).trajectories
        skipped += model.update(batch, sizes, Counters(updates=update))["skipped_steps"]
    return {
        scenario: flat_weights(model.agent),
        f"{scenario}/start": start,
        f"{scenario}/skipped": torch.tensor(skipped),
    }


def scenarios_for(size):
    """Four ranks take long, so they run only those in which their number matters most."""
    if size == 4:
        return ["ppo", "starved", "empty-minibatches"]
    return [name for name in SCENARIOS if size == 2 or name not in DEPEND_ON_RANKS]


def run(place, wanted_device):
    device = choose_device(wanted_device, "device", place.local_rank)
    ranks = Ranks(place, device, Stop(), 60)
    return {
        k: v for name in scenarios_for(place.size) for k, v in train(name, ranks, device).items()
    }


if __name__ == "__main__":
    safetensors.torch.save_file(run(find_placement(), sys.argv[1]), Path(sys.argv[2]))
