"""Steps an actor's environments with the newest weights, and hands on the unrolls."""

import numpy as np

from ..agents.actor_critic import Network
from ..agents.runner import PolicyRunner
from ..core.errors import ConfigError
from ..core.stopping import Stop
from ..envs.vector import VectorEnv
from .appraising import Appraiser
from .exploring import spread_epsilons
from .sender import Sender
from .telemetry import ActorTelemetry
from .unroll import Recorder
from .watcher import Publication, Watcher


def roll_out(
    env: VectorEnv,
    network: Network,
    ticket: int,
    current: Publication,
    watcher: Watcher,
    sender: Sender,
    telemetry: ActorTelemetry,
    stop: Stop,
) -> Publication:
    """Acts until the weights are of another run or stage, or of a finished run. Returns those."""
    spec, clock = current.spec, telemetry.clock
    if env.spaces != spec.spaces:
        raise ConfigError(f"Here {spec.env.id} has {env.spaces}; the learner has {spec.spaces}.")
    network.requires_grad_(False).load_state_dict(current.tensors)
    runner, recorder = PolicyRunner(network, spec, spec.actor.envs), Recorder(spec, telemetry.name)
    runner.observe(env.reset(), np.ones(spec.actor.envs, np.bool_))
    if spec.q:
        epsilons = spread_epsilons(spec.q.exploration, spec.actor.envs, ticket)
        runner.epsilons = epsilons.to(network.device)
    appraiser = Appraiser(spec, runner) if spec.q or spec.sends_values else None
    finished_unroll = None
    while True:
        stop.check()
        newest = watcher.newest()
        if newest and newest is not current:
            clock.begin("other")
            if newest.finished or newest.spec != spec:
                return newest
            network.load_state_dict(newest.tensors)
            current = newest
            clock.updates += 1
        is_held_back = sender.is_held_back()
        if finished_unroll or is_held_back:  # steps taken for a full table would only grow stale
            clock.begin("table_full" if is_held_back and telemetry.is_heard else "sending")
            if sender.is_idle() and finished_unroll:
                sender.send(finished_unroll)
                finished_unroll = None
            continue
        clock.begin("inference")
        recorder.prepare(runner)
        actions, log_probs = runner.act()
        clock.begin("environment")
        step = env.step(actions)
        clock.begin("other")
        finished_unroll = recorder.record(actions, log_probs, current.version, step)
        if appraiser:
            appraiser.note(step, finished_unroll)
        runner.observe(step.observations, step.terminated | step.truncated)
        clock.steps += spec.actor.envs
        telemetry.env_failures += len(step.failed)
