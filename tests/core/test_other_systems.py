"""What macOS would meet, as far as Linux can show it."""

import pytest
import torch
from rollouts import as_batch, make_job, make_model, play
from torch.utils._python_dispatch import TorchDispatchMode

from headrace.core.errors import ConfigError
from headrace.nets import devices
from headrace.runs.progress import Counters

ELSEWHERE = """
import os, pathlib
from headrace.core import system
del os.sched_getaffinity
system._IS_LINUX = system._IS_GLIBC = False
system._CGROUP = pathlib.Path("/nowhere")
pathlib.Path("patched").touch()
"""


@pytest.mark.slow
def test_a_run_needs_nothing_that_only_linux_has(headrace, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ELSEWHERE)
    run = headrace("train", "cartpole", "--steps=3000", PYTHONPATH=str(tmp_path))
    assert run.wait() == 0, run.output
    assert (tmp_path / "patched").exists()


class NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        assert getattr(result, "dtype", None) != torch.float64, function
        return result


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_an_update_can_do_without_float64(monkeypatch, algorithm):
    monkeypatch.setattr(devices, "is_apple", lambda device: True)
    sizes = ("actor={envs: 2, unroll: 8}", "algorithm={batch_steps: 16, minibatch_steps: 16}")
    settings = (f"algorithm={algorithm}", "network.normalize_observations=true", *sizes)
    model = make_model(job := make_job("Pendulum-v1", *settings))
    batch = as_batch(job.spec, play(job.spec, model.policy, 1).trajectories)
    with NoFloat64():
        assert model.update(batch, [2], Counters())["optimizer_steps"]


def test_an_apple_gpu_that_is_not_there_is_refused(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(ConfigError, match="torch sees no Apple GPU"):
        devices.choose_device("mps", "learner.device")
