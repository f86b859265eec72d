"""The actor: joins whatever run the replay server has, and steps environments for it."""

import contextlib
import logging
from collections.abc import Collection

import numpy as np
import torch

from ..client import Client
from ..core.errors import ConfigError
from ..core.machine import usable_cores
from ..core.patience import patiently
from ..core.stopping import Stop, Stopped
from ..envs.names import user_module
from ..envs.registry import make_env
from ..envs.vector import VectorEnv
from ..policy import categorical
from ..policy.networks import make_policy
from ..policy.precision import uses_bf16
from ..policy.spec import TABLE, RunSpec
from ..policy.threads import actor_threads
from .sender import Sender
from .unroll import Recorder
from .watcher import Publication, Watcher

log = logging.getLogger(__name__)


def run_actor(client: Client, allowed_modules: Collection[str], stop: Stop) -> None:
    """Returns when the run has finished, or on a request to stop."""
    watcher = Watcher(client)
    try:
        joined = watcher.wait_for_a_run(stop)
        while not joined.finished:
            spec = joined.spec
            _check_allowed(spec, allowed_modules)
            ticket = patiently(lambda seconds: client.draw_ticket(timeout=seconds), stop, 1.0)
            # A restarted server repeats its tickets, but by then the version has moved on.
            updates = joined.version - spec.first_version
            entropy = np.random.SeedSequence([spec.seed, ticket, updates])
            env_seed, torch_seed = (int(word >> 2) for word in entropy.generate_state(2))
            torch.manual_seed(torch_seed)
            torch.set_num_threads(actor_threads(spec, usable_cores()))
            env = make_env(spec.env.id, spec.env.args, spec.actor.envs, env_seed)
            sender = Sender(client.writer(TABLE), stop)
            with contextlib.closing(env), contextlib.closing(sender):
                log.debug("Acting in %d of %s, seed %d.", spec.actor.envs, spec.env.id, env_seed)
                joined = _roll_out(env, joined, watcher, sender, stop)
        stop.request("the run has finished")
    except Stopped:
        pass
    finally:
        client.close()
        watcher.thread.join(timeout=2)


def _check_allowed(spec: RunSpec, allowed_modules: Collection[str]) -> None:
    """Whoever can publish weights must not thereby be able to run code on every actor."""
    module = user_module(spec.env.id)
    if module is not None and module not in allowed_modules:
        raise ConfigError(
            f"The run's environment needs the module {module!r}. If you trust it, start this "
            "actor with --allow-import and that name."
        )


def _roll_out(
    env: VectorEnv, current: Publication, watcher: Watcher, sender: Sender, stop: Stop
) -> Publication:
    """Acts until the weights belong to another run or to a finished one, and returns those."""
    spec = current.spec
    if env.spaces != spec.spaces:
        raise ConfigError(f"Here {spec.env.id} has {env.spaces}; the learner has {spec.spaces}.")
    policy = make_policy(spec.network, spec.spaces).requires_grad_(False)
    policy.load_state_dict(current.tensors)
    bf16 = uses_bf16(spec.network, torch.device("cpu"))
    observations = env.reset()
    recorder = Recorder(observations, spec.actor.unroll, spec.gamma)
    finished_unroll = None
    while True:
        stop.check()
        newest = watcher.newest()
        if newest and newest is not current:
            if newest.finished or newest.spec != spec:
                return newest
            policy.load_state_dict(newest.tensors)
            current = newest
        if finished_unroll and sender.is_idle():
            sender.send(finished_unroll)
            finished_unroll = None
        if finished_unroll or sender.is_held_back():
            continue
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            logits = policy.logits(torch.from_numpy(np.ascontiguousarray(observations)))
            actions, log_probs = (tensor.numpy() for tensor in categorical.sample(logits))
        step = env.step(actions)
        finished_unroll = recorder.record(actions, log_probs, current.version, step)
        observations = step.observations
