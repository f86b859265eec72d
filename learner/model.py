"""All that a rank learns: network, optimiser, algorithm and normalisers, and one update of them."""

import itertools

import numpy as np
import torch
from torch import Tensor, nn

from ..agents.actor_critic import Network
from ..agents.bc.agent import Cloning
from ..agents.dqn.agent import Dqn
from ..agents.impala.agent import Impala
from ..agents.ppo.agent import Ppo
from ..agents.prediction import Predictor
from ..core.arguments import check_arguments
from ..core.imports import import_class
from ..core.stopping import Stop
from ..experiment.job import Job
from ..nets.inputs import Tensors
from ..nets.normalization import RunningMeanVariance
from ..runs.progress import Counters
from .algorithm import Algorithm, Trainer, Trajectories
from .distributed.ranks import Ranks
from .minibatches import BatchSlice
from .optimizer import Optimizer
from .trainer import Position

_BUILT_IN: dict[str, type[Algorithm]] = {"ppo": Ppo, "impala": Impala, "dqn": Dqn, "bc": Cloning}
# On a CPU, small chunks stay in cache, and keep a request to stop from waiting for a minibatch.
_CPU_CHUNKS = {"mlp": 8192, "nature": 256, "impala": 128}
_OWN_CPU_CHUNK, _CUDA_CHUNK = 256, 4096


class Model:
    def __init__(self, job: Job, ranks: Ranks, device: torch.device, stop: Stop) -> None:
        self._job, self._ranks, config = job, ranks, job.algorithm
        torch.manual_seed(job.spec.seed)
        self.network = network = Network(job.spec, device)
        if job.learner.compile:
            network.encoder.compile()
        chunk = _CPU_CHUNKS.get(job.spec.network.type, _OWN_CPU_CHUNK)
        chunk = _CUDA_CHUNK if device.type == "cuda" else chunk
        self._trainer = Trainer(
            network, config, ranks, chunk, Predictor(network, chunk, stop.check)
        )
        kind = _BUILT_IN.get(config.type) or import_class(config.type, Algorithm, "algorithm.type")  # type: ignore[type-abstract]
        check_arguments(kind, config.args, "algorithm.args")
        self._algorithm, self._returns = kind(self._trainer, **config.args), RunningMeanVariance(())
        parts = {"network": network, "algorithm": self._algorithm, "returns": self._returns}
        self._modules = nn.ModuleDict(parts).to(device)
        trained = {name: p for name, p in self._modules.named_parameters() if p.requires_grad}
        self._optimizer = Optimizer(trained, config.max_gradient_norm, ranks)
        self._trainer._optimizer = self._optimizer

    def state(self) -> dict[str, Tensors]:
        """By the file that holds it in a checkpoint."""
        rest = {k: v for k, v in self._modules.state_dict().items() if not k.startswith("network.")}
        return {
            "policy": self.network.state_dict(),
            "algorithm": rest,
            "optimizer": self._optimizer.state(),
        }

    def load(self, state: dict[str, Tensors]) -> None:
        policy = {f"network.{name}": value for name, value in state["policy"].items()}
        self._modules.load_state_dict(policy | state["algorithm"])
        self._optimizer.load(state["optimizer"])

    def update(self, batch: Trajectories, sizes: list[int], counters: Counters) -> dict[str, float]:
        """`sizes` are each rank's trajectories. One with none passes a stand-in as `batch`."""
        job, ranks = self._job, self._ranks
        ranks.is_idle = not sizes[ranks.rank]
        offset = 0 if ranks.is_idle else sum(sizes[: ranks.rank])
        layout = BatchSlice(offset, len(batch), sum(sizes), job.spec.actor.unroll)
        # Seeded afresh, so that a resumed run draws what an unbroken one would have.
        entropy = np.random.SeedSequence([job.spec.seed, counters.updates])
        shared_seed, *own_seeds = entropy.generate_state(1 + ranks.size).tolist()
        torch.manual_seed(own_seeds[ranks.rank])
        position = Position(counters.updates, counters.steps, job.horizon)
        self._trainer._begin(batch, layout, shared_seed, position)
        self._normalize(batch)
        self._algorithm.update(batch)
        # Such as batch norm's, which each rank moves by its own data.
        own_buffers = itertools.chain(self.network.encoder.buffers(), self._algorithm.buffers())
        ranks.broadcast(next(rank for rank, size in enumerate(sizes) if size), own_buffers)
        return self._trainer._end()

    def log_probs(self, batch: Trajectories) -> Tensor:
        """Of a batch that is not trained on."""
        self._trainer._predictor.forget_batch()
        return self._trainer.review(batch).log_probs

    def _normalize(self, batch: Trajectories) -> None:
        samples = []
        if self._job.algorithm.normalize_rewards:
            samples.append((self._returns, batch._fields["discounted_return"].flatten()))
        for name, moments in self.network.inputs.moments.items():
            seen = batch._stack(name, batch._everything())
            samples.append(
                (moments, seen.flatten(0, 1) if batch.real is None else seen[batch.real])
            )
        sums = [moments.sums(values) for moments, values in samples]
        self._ranks.all_reduce(*sums)
        for (moments, _), total in zip(samples, sums, strict=True):
            moments.absorb(total)
        if self._job.algorithm.normalize_rewards:
            batch.rewards = self._returns.scale(batch.rewards)
