"""Checkpoints, format 1: a folder with safetensors files and JSON. docs/training.md has more."""

import dataclasses
import json
import shutil
from pathlib import Path

import safetensors.torch

from ..core.files import put_in_place
from .config import Job
from .ppo import Ppo
from .progress import Counters
from .publisher import copy_weights
from .run_folder import CHECKPOINTS, checkpoints_in

FORMAT = 1


def save_checkpoint(job: Job, ppo: Ppo, counters: Counters, policy_version: int) -> Path:
    final = job.folder / CHECKPOINTS / f"{counters.steps:012}"
    if final.exists():
        return final
    partial = final.with_name("partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    moments = {
        f"{name}/{key}": value.cpu().contiguous()
        for name, parameter in ppo.policy.named_parameters()
        for key, value in ppo.optimizer.state[parameter].items()
    }
    state = {
        "format": FORMAT,
        "spec": job.spec.model_dump(mode="json", exclude={"first_version"}),
        "policy_version": policy_version,
        "counters": vars(counters) | {"recent_returns": list(counters.recent_returns)},
        "reward_scale": dataclasses.asdict(ppo.reward_scale),
    }
    (partial / "policy.safetensors").write_bytes(safetensors.torch.save(copy_weights(ppo.policy)))
    (partial / "optimizer.safetensors").write_bytes(safetensors.torch.save(moments))
    (partial / "state.json").write_text(json.dumps(state, indent=2), encoding="utf-8")
    put_in_place(partial, final)
    for old in checkpoints_in(job.folder)[: -job.learner.checkpoints_kept]:
        shutil.rmtree(old)
    return final
