"""Gives every rank the state that rank 0 starts from. Only rank 0 needs the run folder."""

import logging
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
from pydantic import TypeAdapter

from ..core.errors import ConfigError
from ..experiment.job import Job
from ..runs.checkpoints import find_checkpoint, restore_newest
from ..runs.folder import TENSOR_FILES
from ..runs.progress import Counters
from .distributed.ranks import Ranks
from .models import Models
from .snapshot import Snapshot

log = logging.getLogger(__name__)

_COUNTERS = TypeAdapter(Counters)


class Start(NamedTuple):
    counters: Counters
    seconds: float
    checkpoint: Path | None


def restore(job: Job, models: Models, ranks: Ranks) -> Start:
    start = Start(Counters(), 0.0, None)
    tensors = dict.fromkeys(TENSOR_FILES, b"")
    if ranks.rank == 0 and job.resume:
        checkpoint = restore_newest(job.folder)
        state = checkpoint.state
        tensors = checkpoint.tensors
        start = Start(state.counters, state.seconds, checkpoint.path)
        log.info("Resuming from %s.", checkpoint.path)
    elif ranks.rank == 0:
        tensors = {name: Snapshot(part).to_bytes() for name, part in models.state().items()}
        if job.start_from:
            earlier = find_checkpoint(job.start_from, "last")
            tensors["policy"] = earlier.tensors["policy"]
            log.info("Starting from the policy in %s.", earlier.path)
    state_by_file = {
        name: safetensors.torch.load(ranks.broadcast_bytes(tensors[name])) for name in tensors
    }
    try:
        models.load(state_by_file)
    except (RuntimeError, KeyError) as error:
        reason = " ".join(str(error).split())
        raise ConfigError(f"The network or algorithm no longer fits its state: {reason}") from None
    counters = _COUNTERS.validate_json(ranks.broadcast_bytes(_COUNTERS.dump_json(start.counters)))
    return start._replace(counters=counters)
