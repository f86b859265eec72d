"""What an update asks of a GPU, seen without one.

torch's CPU build has no fake CUDA tensors, so these run on its `meta` device. A tensor there has no
values: reading one on the host raises, and so does a result whose size depends on them.
"""

import contextlib

import pytest
import torch
from rollouts import as_batch, make_job, make_model, play
from torch.utils._python_dispatch import TorchDispatchMode

from headrace.learner.context import RankContext
from headrace.learner.model import FiniteCheck
from headrace.runs.progress import Counters

META = torch.device("meta")
SHORT_EPISODES = "env.args.max_episode_steps=5"


class Operations(TorchDispatchMode):
    """Counts kernels, and refuses a copy from the host, for which a GPU would wait."""

    def __init__(self):
        super().__init__()
        self.count = 0
        self.is_paused = False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is not torch.ops.aten._local_scalar_dense.default and not self.is_paused:
            self.count += not function.is_view
            given = torch.utils._pytree.tree_leaves((args, kwargs, result))
            places = {t.device for t in given if isinstance(t, torch.Tensor) and t.ndim}
            assert len(places) <= 1, f"{function} mixes {places}"
        return result


@pytest.fixture
def count(monkeypatch):
    """Stands in for the few things that `meta` lacks, and for the one read of the metrics."""
    operations = None

    def as_one_kernel(kernel):
        def call(*args, **kwargs):
            operations.count += 1
            operations.is_paused = True
            with torch.no_grad():  # cuDNN has a fused backward pass too, but `meta` has not
                outputs, *rest = kernel(*args, **kwargs)
            operations.is_paused = False
            return outputs + args[0].sum() + sum(weight.sum() for weight in args[2]), *rest

        return call

    def count_in(env, *settings):
        nonlocal operations
        job = make_job(env, "actor.envs=2", "network.precision=fp32", *settings)
        unrolls = job.trajectories // 2
        batch = as_batch(
            job.spec, play(job.spec, make_model(job).policy, unrolls).trajectories, META
        )
        with monkeypatch.context() as patch:
            patch.setattr(FiniteCheck, "has_diverged", lambda *_: False)
            patch.setattr(RankContext, "metrics", lambda _: {})
            patch.setattr(torch, "Generator", FakeGenerator)
            patch.setattr(torch, "rand", lambda *size, **_: torch.empty(size, device=META))
            patch.setattr(torch, "randperm", lambda n, **_: torch.arange(n, device=META))
            patch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
            for name in ("lstm", "gru"):
                patch.setattr(torch, name, as_one_kernel(getattr(torch, name)))
            model = make_model(job, META)
            with Operations() as operations:
                model.update(batch, [len(batch)], Counters())
        return operations.count

    return count_in


class FakeGenerator:
    def __init__(self, device):
        self.device = device

    def manual_seed(self, seed):
        return self


def sized(unroll):
    sizes = f"batch_steps: {4 * unroll}, minibatch_steps: {2 * unroll}, epochs: 1"
    return f"actor.unroll={unroll}", f"algorithm={{{sizes}}}"


@pytest.mark.parametrize(
    ("env", "settings", "most"),
    [
        ("CartPole-v1", ["algorithm=ppo"], 800),
        ("CartPole-v1", ["algorithm=ppo", "network.memory=lstm"], 950),
        ("CartPole-v1", ["algorithm=impala", "network.memory=gru"], 550),
        ("CartPole-v1", ["algorithm=ppg", "algorithm.phase_updates=1"], 2400),
        ("CartPole-v1", ["algorithm=dqn"], 650),
        ("Pendulum-v1", ["algorithm=sac"], 800),
        ("toy_envs:Noise-v0", ["network=impoola", "env.frame_stack=2"], 1800),
    ],
)
def test_an_update_waits_for_nothing_and_has_no_loop_over_time(count, env, settings, most):
    """A loop would add at least three kernels for each of the 24 further steps."""
    short, long = (count(env, SHORT_EPISODES, *settings, *sized(n)) for n in (8, 32))
    assert 0 < short <= long <= min(most, short + 24)


def test_a_read_on_the_host_would_be_found(count):
    """`max_kl` looks at the KL once an epoch."""
    with pytest.raises(RuntimeError, match="meta tensors"):
        count("CartPole-v1", *sized(8), "algorithm.max_kl=0.1")
