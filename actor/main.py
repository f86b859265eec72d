"""The life of an actor: it joins whatever run the replay server has, until that has finished."""

import contextlib
import logging
from collections.abc import Collection

import numpy as np
import safetensors.torch
import torch

from ..agents.actor_critic import Network
from ..agents.threads import actor_threads
from ..client import Client
from ..core.errors import ConfigError
from ..core.machine import usable_cores
from ..core.retry import retry
from ..core.stopping import Stop, Stopped
from ..core.vitals import Vitals
from ..envs.registry import make_env
from ..nets.devices import choose_device
from .imports import check_allowed
from .rollout import roll_out
from .sender import Sender
from .telemetry import ActorTelemetry
from .watcher import FINISHED, Watcher

log = logging.getLogger(__name__)


def run_actor(
    client: Client,
    allowed_modules: Collection[str],
    exit_when_finished: bool,
    stop: Stop,
    vitals: Vitals,
) -> None:
    """`exit_when_finished` is about a run that had finished before this actor came."""
    watcher, telemetry = Watcher(client, safetensors.torch.load), ActorTelemetry(client)
    vitals.read, vitals.is_ready = telemetry.readings, True
    try:
        joined = watcher.wait_for_a_run(stop, exit_when_finished)
        while not joined.finished:
            spec = joined.spec
            if spec.dataset:
                raise ConfigError("This run trains on a dataset. Start `headrace feed` for it.")
            check_allowed(spec.env, spec.network, allowed_modules)
            ticket = retry(lambda seconds: client.draw_ticket(timeout=seconds), stop, 1.0)
            # A restarted server repeats its tickets, but by then the version has moved on.
            updates = spec.first_update + joined.version - spec.first_version
            entropy = np.random.SeedSequence([spec.seed, ticket, updates])
            env_seed, torch_seed = (int(word >> 2) for word in entropy.generate_state(2))
            torch.manual_seed(torch_seed)
            torch.set_num_threads(actor_threads(spec, usable_cores()))
            network = Network(spec, choose_device(spec.actor.device, "actor.device", ticket))
            env = make_env(spec.env, spec.actor.envs, env_seed)
            sender = Sender(client, spec, stop)
            with contextlib.closing(env), contextlib.closing(sender):
                log.debug("Acting in %d of %s, seed %d.", spec.actor.envs, spec.env.id, env_seed)
                joined = roll_out(env, network, ticket, joined, watcher, sender, telemetry, stop)
        stop.request(FINISHED)
    except Stopped:
        pass
    finally:
        telemetry.close()
        client.close()
        watcher.thread.join(timeout=2)
