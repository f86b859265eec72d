"""Holds all that a rank learns: each policy's agent, optimisers and normalisers."""

import copy
import random
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from ..agents.actor_critic import ActorCritic
from ..agents.agent import Agent
from ..agents.config import Schedule
from ..agents.factory import make_agent
from ..agents.optimizers import Adam, Muon
from ..agents.spec import NON_POLICY_PREFIX, OFFERED_OPPONENT
from ..agents.trajectories import BatchSlice, Trajectories
from ..core.errors import ConfigError, HeadraceError
from ..core.seeding import seed_everything
from ..core.stopping import Stop
from ..experiment.job import Job
from ..nets.devices import move_to
from ..nets.inputs import RunningMeanVariance
from ..nets.tensors import Tensors, pack_state, unpack_state
from ..runs.folder import TENSOR_FILES
from ..runs.progress import Counters
from .context import RankContext, RankParts
from .optimization import StepGraphs
from .pool import Pool
from .ranks import Ranks
from .thread_tuner import ThreadTuner
from .warm_up import BrakedOptimization, adapt_trust, policy_rate

# A chunk is the number of steps that go through a network at once. On a CPU, small chunks stay in
# cache, and a request to stop need not wait for a whole minibatch.
_CPU_CHUNKS = {"mlp": 16_384, "attention": 64, "strips": 64, "impala": 128, "impoola": 128}
_CPU_CHUNK = 256
_GPU_CHUNK = 4096
_WORK_PER_THREAD = 8_000_000
"""An MLP gets a thread for this many weights times steps of a minibatch. Less would only spin."""

_POOL = f"{NON_POLICY_PREFIX}pool"


class NonFiniteError(HeadraceError):
    pass


class FiniteCheck:
    """The check finds weights that have diverged. A buffer, such as a mask, may be infinite."""

    def __init__(self, initial: Tensors, buffers: Collection[str] = ()) -> None:
        """Exempts the tensors that fail the check from the start."""
        self._buffers = buffers
        self._exempt: set[str] = set()
        self._exempt = {name for name in initial if self.has_diverged(name, initial[name])}

    def has_diverged(self, name: str, tensor: Tensor) -> bool:
        is_from_pool = name.startswith(
            NON_POLICY_PREFIX
        )  # the pool's weights were checked when they were new
        if is_from_pool or name in self._exempt or not tensor.is_floating_point():
            return False
        values = tensor.float() if tensor.element_size() == 1 else tensor  # float8 has few kernels
        return bool(values.isnan().any() if name in self._buffers else not values.isfinite().all())


class Snapshot:
    """A snapshot copies tensors to the CPU, so that another thread can serialise them."""

    def __init__(self, tensors: Tensors, check: FiniteCheck | None = None) -> None:
        self._tensors = {
            name: tensor.detach().to("cpu", non_blocking=tensor.is_cuda, copy=True)
            for name, tensor in tensors.items()
        }
        self._check = check
        self._copied = None
        if any(tensor.is_cuda for tensor in tensors.values()):
            self._copied = torch.cuda.current_stream().record_event()

    def to_bytes(self) -> bytes:
        """Serialises the tensors, and refuses any that fails the check."""
        if self._copied:
            self._copied.synchronize()
        for name, tensor in self._tensors.items():
            if self._check and self._check.has_diverged(name, tensor):
                raise NonFiniteError(
                    f"{name!r} is no longer finite, so these weights were neither published nor "
                    "saved. Lower algorithm.learning_rate, and resume from the last checkpoint."
                )
        return safetensors.torch.save({name: t.contiguous() for name, t in self._tensors.items()})


class Model:
    """A model is one policy's agent, with its optimisers and its reward normaliser."""

    def __init__(
        self, job: Job, ranks: Ranks, device: torch.device, stop: Stop, name: str = ""
    ) -> None:
        """Builds the agent. `name` is the policy's name if the run has several, or else empty."""
        if job.learner.cuda_graph and ranks.size > 1:
            raise ConfigError(
                "Ranks vote on the host in each step, which a CUDA graph cannot repeat. Set "
                "learner.cuda_graph to false, or train on one rank."
            )
        self._job = job
        self._ranks = ranks
        self.name = name
        self.device = device
        self.agent = make_agent(job.spec, job.algorithm, device)
        self.policy = self.agent.policy
        self.returns = move_to(RunningMeanVariance(()), device)
        """Rewards are scaled by these running moments of the discounted return."""
        if job.learner.compile:
            for module_name, module in self.agent.named_modules():
                if module_name.rpartition(".")[2] == "encoder":
                    module.compile()
                elif isinstance(module, ActorCritic):
                    module.fuses_heads = False  # which would bypass the compiled encoder
        self.optimizations = _optimizations(self.agent, job, ranks)
        chunk = _CPU_CHUNKS.get(job.spec.network.type, _CPU_CHUNK)
        chunk = chunk if device.type == "cpu" else _GPU_CHUNK
        if job.spec.network.type == "mlp" and not job.learner.threads:
            work = sum(w.numel() for w in self.agent.parameters() if w.requires_grad)
            work *= job.algorithm.minibatch_steps // ranks.size * (device.type == "cpu")
            torch.set_num_threads(min(torch.get_num_threads(), max(1, work // _WORK_PER_THREAD)))
        is_adaptive = device.type == "cpu" and not (job.learner.threads or job.spec.lockstep)
        self.tuner = ThreadTuner(is_adaptive, has_peers=ranks.size > 1)
        self.graphs = StepGraphs(job.learner.cuda_graph and device.type == "cuda")
        self._parts = RankParts(
            job, self.agent, self.optimizations, ranks, stop, chunk, self.tuner, self.graphs
        )
        trained = {self.agent.checkpoint_name(k) for k, _ in self.agent.named_parameters()}
        trained |= {name for name, _ in self.policy.named_parameters()}
        state = self.state()
        initial = state["policy"] | state["algorithm"]
        untrained = {name for name in initial if name.partition("#")[0] not in trained}
        self.buffers = untrained - set(self._normalizer_buffers())
        """The tensors of these names may be infinite, as a mask or a bound is."""

    def _normalizer_buffers(self) -> list[str]:
        """Returns the names of the built-in normalisers' buffers, which must stay finite."""
        inputs = self.policy.inputs.state_dict(prefix="inputs.")
        return [*inputs, *self.returns.state_dict(prefix="returns.")]

    def state(self) -> dict[str, Tensors]:
        """Returns every tensor, grouped by the checkpoint file that holds it."""
        stored = {self.agent.checkpoint_name(k): v for k, v in self.agent.state_dict().items()}
        rest = {name: value for name, value in stored.items() if not name.startswith("network.")}
        return {
            "policy": pack_state(self.policy.state_dict()),
            "algorithm": pack_state(rest) | self.returns.state_dict(prefix="returns."),
            "optimizer": {
                self._prefix(name) + key: value
                for name, optimization in self.optimizations.items()
                for key, value in pack_state(optimization.state()).items()
            },
        }

    def load(self, state: dict[str, Tensors]) -> None:
        names = {self.agent.checkpoint_name(name): name for name in self.agent.state_dict()}
        stored = {f"network.{k}": v for k, v in unpack_state(state["policy"]).items()}
        stored |= unpack_state(state["algorithm"])
        self.returns.load_state_dict(_pop_prefixed(stored, "returns."))
        self.agent.load_state_dict({names.get(k, k): v for k, v in stored.items()})
        optimizer_state = unpack_state(state["optimizer"])
        for name, optimization in self.optimizations.items():
            optimization.load(_pop_prefixed(optimizer_state, self._prefix(name)))
        if optimizer_state:
            raise KeyError(min(optimizer_state))

    def _prefix(self, optimizer: str) -> str:
        """Returns the prefix of an optimiser's checkpoint keys, as two may share a parameter."""
        return f"{optimizer}/" if len(self.optimizations) > 1 else ""

    def update(self, batch: Trajectories, sizes: list[int], counters: Counters) -> dict[str, float]:
        """Normalises the batch, runs the agent's update on it, and returns the metrics.

        `sizes` has each rank's number of trajectories. A rank with none passes a placeholder.
        """
        ranks = self._ranks
        config = self._job.algorithm
        ranks.is_idle = not sizes[ranks.rank]
        # Each update is seeded afresh, so that a resumed run draws what an unbroken one would.
        entropy = np.random.SeedSequence([self._job.spec.seed, counters.updates])
        shared_seed, *own_seeds = entropy.generate_state(1 + ranks.size).tolist()
        seed_everything(own_seeds[ranks.rank])
        offset = sum(sizes[: ranks.rank])
        batch.place = BatchSlice(offset, sizes[ranks.rank], sum(sizes), batch.place.length)
        context = self.context_for(batch, counters, shared_seed)
        schedules = {k: context.value_of(v) for k, v in config if isinstance(v, Schedule)}
        schedules["learning_rate"] *= counters.plateau.rate_factor
        if warm_up := counters.warm_up:
            schedules["policy_rate"] = policy_rate(warm_up, counters.steps)
            for optimization in self.optimizations.values():
                optimization.brake(self.policy, schedules["policy_rate"])
        if peak := config.learning_rate.peak:
            for optimization in self.optimizations.values():
                optimization.scale_rates(schedules["learning_rate"] / peak)
        self._normalize(batch)
        self.agent.update(batch, context)
        self.graphs.end_update()
        first_with_data = next(rank for rank, size in enumerate(sizes) if size)
        ranks.broadcast(first_with_data, self._local_buffers())
        metrics = context.metrics()
        if warm_up:
            adapt_trust(warm_up, schedules["policy_rate"], metrics)
        return metrics | schedules | {"threads": self.tuner.threads}

    def context_for(self, batch: Trajectories, counters: Counters, seed: int = 0) -> RankContext:
        return RankContext(self._parts, batch, counters.steps, counters.updates_of(self.name), seed)

    def _local_buffers(self) -> list[Tensor]:
        """Returns the buffers that each rank updates from its own data, such as batch norm's."""
        synchronized = set(self.policy.inputs.buffers())
        return [buffer for buffer in self.agent.buffers() if buffer not in synchronized]

    def _normalize(self, batch: Trajectories) -> None:
        """Updates the normalisers from all ranks' data, and scales the batch's rewards."""
        samples = []
        if self._job.algorithm.normalize_rewards:
            samples.append((self.returns, batch.fields["discounted_return"].flatten()))
        for name, moments in self.policy.inputs.moments.items():
            observations = batch.observation(name, batch.all_steps())
            values = observations.flatten(0, 1) if batch.real is None else observations[batch.real]
            samples.append((moments, values))
        sums = [moments.sums(values) for moments, values in samples]
        self._ranks.all_reduce(*sums)
        for (moments, _), total in zip(samples, sums, strict=True):
            moments.update_moments(total)
        if self._job.algorithm.normalize_rewards:
            batch.rewards = self.returns.scale(batch.rewards)


def _optimizations(agent: Agent[Any, Any], job: Job, ranks: Ranks) -> dict[str, BrakedOptimization]:
    config = job.algorithm
    names: dict[Tensor, str] = {p: agent.checkpoint_name(n) for n, p in agent.named_parameters()}
    optimizers = agent.optimizers(config.learning_rate.peak)
    if config.optimizer != "adam" and not any(
        isinstance(optimizer, Adam | Muon) for optimizer in optimizers.values()
    ):
        raise ConfigError(
            f"{config.type} builds its own optimisers. Set algorithm.optimizer to adam, or have "
            "the agent call self.make_optimizer."
        )
    optimizations = {
        name: BrakedOptimization(optimizer, names, config.max_gradient_norm, ranks)
        for name, optimizer in optimizers.items()
    }
    optimized = {
        weight for optimization in optimizations.values() for weight in optimization.weights
    }
    for name, weight in agent.named_parameters():
        if weight.requires_grad and weight not in optimized:
            raise ConfigError(
                f"No optimiser of {config.type} holds {name!r}, so it would never be trained. "
                "Add it to one, or turn off its requires_grad."
            )
    return optimizations


def _pop_prefixed(tensors: Tensors, prefix: str) -> Tensors:
    """Removes the tensors whose names have the prefix, and returns them with it stripped."""
    names = [name for name in tensors if name.startswith(prefix)]
    return {name.removeprefix(prefix): tensors.pop(name) for name in names}


def published_state(policy: nn.Module, as_bf16: bool) -> Tensors:
    """Returns a policy's tensors for the actors, with its matrices in bfloat16 if `as_bf16`.

    Vectors and buffers are never rounded: they are small, and may hold means or counts.
    """
    tensors = pack_state(policy.state_dict())
    for name, weight in policy.named_parameters():
        if as_bf16 and weight.ndim > 1 and weight.dtype == torch.float32 and name in tensors:
            tensors[name] = tensors[name].bfloat16()
    return tensors


class Models:
    """This class holds the model of each policy, and the pool of opponents for self-play."""

    def __init__(self, job: Job, ranks: Ranks, device: torch.device, stop: Stop) -> None:
        self.device = device
        are_several = len(job.spec.spaces.policies) > 1
        self.by_policy = {
            name: Model(policy_job, ranks, device, stop, name if are_several else "")
            for name, policy_job in job.policies.items()
        }
        self.pool = Pool(job.spec.self_play.pool_size) if job.spec.self_play else None
        """Only rank 0 keeps the pool up to date."""
        self._job = job
        self._prefix = job.spec.prefix_of
        initial = self.state()
        buffers = {self._prefix(k) + name for k, m in self.by_policy.items() for name in m.buffers}
        self.finite_check = FiniteCheck(initial["policy"] | initial["algorithm"], buffers)

    @property
    def rating(self) -> float | None:
        return self.pool.rating if self.pool else None

    def state(self) -> dict[str, Tensors]:
        """Returns the tensors of all policies and the pool, grouped by checkpoint file."""
        states = {name: model.state() for name, model in self.by_policy.items()}
        files = {f: self._join({k: own[f] for k, own in states.items()}) for f in TENSOR_FILES}
        if self.pool:
            files["algorithm"] |= pack_state({_POOL: self.pool.state()})
        return files

    def load(self, state: dict[str, Tensors]) -> None:
        files = {file: unpack_state(tensors) for file, tensors in state.items()}
        for name, model in self.by_policy.items():
            model.load({f: pack_state(self._job.spec.weights_of(name, files[f])) for f in files})
        if self.pool:
            self.pool.load(files["algorithm"][_POOL])

    def add_to_pool(self, updates: int) -> None:
        """Adds a copy of the current weights to the pool of opponents."""
        assert self.pool
        weights = {
            self._prefix(name) + key: _copied(value)
            for name, model in self.by_policy.items()
            for key, value in model.policy.state_dict().items()
        }
        self.pool.add(updates, weights)

    def published(self, updates: int) -> Tensors:
        """Returns the tensors for the actors. Only one opponent goes along, to bound the size."""
        as_bf16 = self._job.learner.publish_bf16
        by_policy = {
            k: published_state(model.policy, as_bf16) for k, model in self.by_policy.items()
        }
        tensors = self._join(by_policy)
        if self.pool:
            number = self.pool.draw(random.Random(f"{self._job.spec.seed} {updates}"))
            offer = {"number": number, "weights": self.pool.members[number].weights}
            tensors |= pack_state({OFFERED_OPPONENT: offer})
        return tensors

    def _join(self, by_policy: Mapping[str, Tensors]) -> Tensors:
        if len(by_policy) == 1:
            return next(iter(by_policy.values()))
        # The states are packed again, since a module's extra state refers to its tensors by name.
        states = ((self._prefix(name), unpack_state(state)) for name, state in by_policy.items())
        return pack_state({prefix + k: v for prefix, state in states for k, v in state.items()})


def _copied(value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
