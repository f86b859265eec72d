"""The actor: joins whatever run the replay server has, and steps environments for it."""

import contextlib
import logging
import os
import socket
from collections.abc import Collection

import numpy as np
import torch

from ..client import Client
from ..core.errors import ConfigError
from ..core.machine import usable_cores
from ..core.patience import patiently
from ..core.stopping import Stop, Stopped
from ..envs.registry import make_env
from ..envs.vector import VectorEnv
from ..policy.devices import choose_device
from ..policy.network import Network
from ..policy.player import Player
from ..policy.spec import TABLE
from ..policy.threads import actor_threads
from .imports import check_allowed
from .sender import Sender
from .unroll import Recorder
from .watcher import Publication, Watcher

log = logging.getLogger(__name__)

FINISHED = "the run has finished"


def run_actor(client: Client, allowed_modules: Collection[str], stop: Stop) -> None:
    """Returns when the run has finished, or on a request to stop."""
    watcher, name = Watcher(client), f"{socket.gethostname()[:100]}:{os.getpid()}"
    try:
        joined = watcher.wait_for_a_run(stop)
        while not joined.finished:
            spec = joined.spec
            check_allowed(spec.env, spec.network, allowed_modules)
            ticket = patiently(lambda seconds: client.draw_ticket(timeout=seconds), stop, 1.0)
            # A restarted server repeats its tickets, but by then the version has moved on.
            updates = spec.first_update + joined.version - spec.first_version
            entropy = np.random.SeedSequence([spec.seed, ticket, updates])
            env_seed, torch_seed = (int(word >> 2) for word in entropy.generate_state(2))
            torch.manual_seed(torch_seed)
            torch.set_num_threads(actor_threads(spec, usable_cores()))
            network = Network(spec, choose_device(spec.actor.device, "actor.device", ticket))
            env = make_env(spec.env, spec.actor.envs, env_seed)
            sender = Sender(client.writer(TABLE, producer=name), stop)
            with contextlib.closing(env), contextlib.closing(sender):
                log.debug("Acting in %d of %s, seed %d.", spec.actor.envs, spec.env.id, env_seed)
                recorder = Recorder(spec, name)
                joined = _roll_out(env, network, recorder, joined, watcher, sender, stop)
        stop.request(FINISHED)
    except Stopped:
        pass
    finally:
        client.close()
        watcher.thread.join(timeout=2)


def _roll_out(
    env: VectorEnv,
    network: Network,
    recorder: Recorder,
    current: Publication,
    watcher: Watcher,
    sender: Sender,
    stop: Stop,
) -> Publication:
    """Acts until the weights are of another run or stage, or of a finished run. Returns those."""
    spec = current.spec
    if env.spaces != spec.spaces:
        raise ConfigError(f"Here {spec.env.id} has {env.spaces}; the learner has {spec.spaces}.")
    network.requires_grad_(False).load_state_dict(current.tensors)
    player = Player(network, spec, spec.actor.envs)
    player.observe(env.reset(), np.ones(spec.actor.envs, np.bool_))
    finished_unroll = None
    while True:
        stop.check()
        newest = watcher.newest()
        if newest and newest is not current:
            if newest.finished or newest.spec != spec:
                return newest
            network.load_state_dict(newest.tensors)
            current = newest
        if finished_unroll and sender.is_idle():
            sender.send(finished_unroll)
            finished_unroll = None
        if finished_unroll or sender.is_held_back():
            continue
        recorder.prepare(player)
        actions, log_probs = player.act()
        step = env.step(actions)
        finished_unroll = recorder.record(actions, log_probs, current.version, step)
        player.observe(step.observations, step.terminated | step.truncated)
