"""Steps that are replayed, against steps that are run.

A tape stands in for the CUDA graph, and has its rules: no Python runs again, every kernel reads and
writes the memory that it did in the capture, and the host may read nothing.
"""

import contextlib
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from rollouts import CPU, as_batch, flat_weights, make_job, make_model, play
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from headrace.core.errors import ConfigError
from headrace.runs.progress import Counters

SIZES = ("actor={envs: 4, unroll: 4}", "algorithm={batch_steps: 48, minibatch_steps: 12}")


class Tape(TorchDispatchMode):
    replays = 0

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        if kernel is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = kernel(*args, **kwargs or {})
        if not kernel.is_view and torch.Tag.inplace_view not in kernel.tags:
            self.kernels.append((kernel, args, kwargs or {}, result))
        return result

    def capture_begin(self, pool, capture_error_mode):
        self.kernels = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        self.is_ahead = True  # unlike a capture, recording has done the work once

    def pool(self):
        return None

    @torch.no_grad()
    def replay(self):
        Tape.replays += 1
        for kernel, args, kwargs, result in [] if self.is_ahead else self.kernels:
            again = kernel(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if old is not None and old is not new:
                    old.data.copy_(new)
        self.is_ahead = False


@pytest.fixture(autouse=True)
def tapes(monkeypatch):
    stream = SimpleNamespace(wait_stream=lambda _: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Tape)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(Tape, "replays", 0)


def train(job, is_replayed):
    """Two updates, with other data and other rates."""
    model = make_model(job)
    model.graphs.is_on = is_replayed
    seen = []
    for count in range(2):
        batch = as_batch(job.spec, play(job.spec, model.policy, 3, seed=count).trajectories)
        metrics = model.update(batch, [len(batch)], Counters(updates=count, steps=400 * count))
        metrics.pop("threads", None)  # timing decides it
        seen.append((metrics, batch.priorities.nan_to_num().tolist()))
    return flat_weights(model.agent), seen


@pytest.mark.parametrize(
    ("env", "settings", "replays"),
    [
        ("CartPole-v1", ["algorithm=ppo"], 30),
        ("CartPole-v1", ["algorithm=ppo", "algorithm.max_kl=1e-6"], 6),
        ("CartPole-v1", ["algorithm=ppg", "algorithm={phase_updates: 2, auxiliary_epochs: 1}"], 36),
        ("CartPole-v1", ["algorithm=impala", "network.memory=gru"], 6),
        ("CartPole-v1", ["algorithm=dqn"], 6),
        ("Pendulum-v1", ["algorithm=sac", "algorithm.policy_delay=1"], 12),
        ("Pendulum-v1", ["algorithm=sac", "network={memory: gru, hidden: 8}"], 8),
        ("toy_envs:Noise-v0", ["network.precision=fp32", "algorithm.epochs=1"], 6),
    ],
)
def test_replayed_steps_learn_what_steps_that_are_run_do(env, settings, replays):
    job = make_job(env, *settings, *SIZES, "steps=1000")
    (expected, reports), (found, replayed_reports) = train(job, False), train(job, True)
    assert Tape.replays == replays
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(replayed_reports, reports, atol=1e-5, rtol=1e-4)


def test_an_update_leaves_no_hold_on_its_batch():
    job = make_job("CartPole-v1", *SIZES)
    model = make_model(job)
    model.graphs.is_on = True
    batch = as_batch(job.spec, play(job.spec, model.policy, 3).trajectories)
    model.update(batch, [len(batch)], Counters())
    held = weakref.ref(batch)
    del batch
    gc.collect()
    assert held() is None


def test_a_read_on_the_host_names_the_setting(monkeypatch):
    monkeypatch.setattr("headrace.agents.ppo.agent.approximate_kl", lambda x: x + x.max().item())
    with pytest.raises(ConfigError, match=r"(?s)Set learner\.cuda_graph to false.*not permitted"):
        train(make_job("CartPole-v1", *SIZES), True)


def test_a_cpu_takes_no_notice_of_it_and_several_ranks_are_refused():
    job = make_job("CartPole-v1", "learner.cuda_graph=true")
    assert not make_model(job).graphs.is_on
    with pytest.raises(ConfigError, match="train on one rank"):
        make_model(job, CPU, SimpleNamespace(size=2))
