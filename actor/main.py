"""The life of an actor: it joins whatever run the replay server has, until that has finished."""

import contextlib
import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch

from ..agents.factory import make_policy
from ..agents.runner import PolicyRunner
from ..agents.spec import RunSpec
from ..agents.threads import actor_threads
from ..client import Client
from ..core.errors import ConfigError
from ..core.machine import usable_cores
from ..core.retry import retry
from ..core.stopping import Stop, Stopped
from ..core.vitals import Vitals
from ..envs.registry import make_env
from ..envs.vector import Step
from ..nets.devices import choose_device, make_repeatable
from ..nets.state import unpack_state
from .imports import check_allowed
from .lockstep import LockstepActor
from .rollout import roll_out
from .sender import Sender
from .telemetry import ActorTelemetry
from .unroll import Recorder, Unroll
from .watcher import FINISHED, Publication, Watcher

log = logging.getLogger(__name__)


def run_actor(
    client: Client,
    allowed_modules: Collection[str],
    exit_when_finished: bool,
    stop: Stop,
    vitals: Vitals,
) -> None:
    """`exit_when_finished` is about a run that had finished before this actor came."""
    watcher = Watcher(client, lambda data: unpack_state(safetensors.torch.load(data)))
    telemetry = ActorTelemetry(client)
    vitals.read = telemetry.readings
    vitals.is_ready = True
    try:
        joined = watcher.wait_for_a_run(stop, exit_when_finished)
        while not joined.finished:
            if joined.spec.dataset:
                raise ConfigError("This run trains on a dataset. Start `headrace feed` for it.")
            check_allowed(joined.spec, allowed_modules)
            joined = _Actor(client, watcher, telemetry, stop).act_in(joined)
        stop.request(FINISHED)
    except Stopped:
        pass
    finally:
        telemetry.close()
        client.close()
        watcher.thread.join(timeout=2)


@dataclass
class _Actor:
    client: Client
    watcher: Watcher
    telemetry: ActorTelemetry
    stop: Stop

    def act_in(self, joined: Publication) -> Publication:
        """Acts until the weights are of another run or stage, or of a finished run."""
        spec = joined.spec
        ticket = retry(lambda seconds: self.client.draw_ticket(timeout=seconds), self.stop, 1.0)
        if spec.lockstep:  # the actors of one run draw tickets that follow each other
            ticket %= spec.actor.count
        # A restarted server repeats its tickets, but by then the version has moved on.
        updates = spec.first_update + joined.version - spec.first_version
        entropy = np.random.SeedSequence([spec.seed, ticket, updates])
        env_seed, torch_seed = (int(word >> 2) for word in entropy.generate_state(2))
        device = choose_device(spec.actor.device, "actor.device", ticket)
        if spec.lockstep:
            make_repeatable(device)
        policy = make_policy(spec, device).requires_grad_(False)
        torch.manual_seed(torch_seed)
        reported = policy.start_exploring(spec.actor.envs, ticket)
        runner = PolicyRunner(policy, spec, spec.actor.envs, torch_seed)
        with contextlib.closing(make_env(spec.env, spec.actor.envs, env_seed)) as env:
            if found := env.spaces.difference(spec.spaces, "here", "in the learner"):
                raise ConfigError(f"{spec.env.id} has other spaces than the learner's: {found}.")
            torch.set_num_threads(actor_threads(spec, usable_cores()))  # it may have set its own
            log.debug("Acting in %d of %s, seed %d.", spec.actor.envs, spec.env.id, env_seed)
            recorder = Recorder(spec, self.telemetry.name)
            steps = roll_out(env, runner, recorder, self.telemetry.clock)
            if spec.lockstep:
                parts = (self.client, self.watcher, self.telemetry, self.stop)
                return LockstepActor(*parts, runner, steps).run(joined, spec.lockstep, ticket)
            with contextlib.closing(Sender(self.client, spec, reported, self.stop)) as sender:
                return self._run_freely(spec, steps, runner, sender)

    def _run_freely(
        self,
        spec: RunSpec,
        steps: Iterator[tuple[Step, Unroll | None]],
        runner: PolicyRunner,
        sender: Sender,
    ) -> Publication:
        telemetry = self.telemetry
        clock = telemetry.clock
        unroll = None
        while True:
            self.stop.check()
            newest = self.watcher.newest()
            if newest and newest.version != runner.version:
                clock.begin("other")
                if newest.finished or newest.spec != spec:
                    return newest
                runner.load(newest.tensors)
                clock.updates += bool(runner.version)
                runner.version = telemetry.version = newest.version
            is_held_back = sender.is_held_back()
            if unroll or is_held_back:  # steps taken for a full table would only grow stale
                clock.begin("table_full" if is_held_back and telemetry.is_heard else "sending")
                if sender.is_idle() and unroll:
                    sender.send(unroll)
                    unroll = None
            else:
                step, unroll = next(steps)
                telemetry.env_failures += len(step.failed)
