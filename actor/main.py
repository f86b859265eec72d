"""The life of an actor: it joins whatever run the replay server has, until that has finished."""

import contextlib
import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..agents.inference import Loadable
from ..agents.runner import PolicyRunner
from ..agents.spec import RunSpec
from ..client import Client
from ..client.inference import InferenceClient
from ..core.errors import ConfigError
from ..core.stopping import Stop, Stopped, retry
from ..core.vitals import ACTOR_ACTIVITIES, TimeSplit, Vitals
from ..envs.games.rounds import Round
from ..envs.games.vector import Games
from ..envs.names import derive_seed
from ..envs.registry import make_env
from ..envs.vector import Step, VectorEnv
from .games import roll_out_games
from .imports import actor_modules, check_allowed
from .lineup import Lineup
from .lockstep import LockstepActor
from .remote_inference import RemoteInference
from .rollout import overlapped, roll_out
from .sender import Finished, Sender
from .telemetry import ActorTelemetry
from .unroll import Recorder
from .watcher import FINISHED, Publication, Superseded, Watcher

if TYPE_CHECKING:
    from ..agents.local_inference import LocalInference

log = logging.getLogger(__name__)


def run_actor(
    client: Client,
    allowed_modules: Collection[str],
    exit_when_finished: bool,
    stop: Stop,
    vitals: Vitals,
    inference: str | None = None,
) -> None:
    """`exit_when_finished` is about a run that had finished before this actor came.

    With the address of an `inference` role, it imports no torch and fetches no weights.
    """
    if inference:
        watcher = Watcher(client, decode=None)
    else:
        from ..agents.local_inference import decode_weights

        watcher = Watcher(client, decode_weights)
    telemetry = ActorTelemetry(client, is_central=bool(inference))
    vitals.read = telemetry.readings
    vitals.is_ready = True
    try:
        joined = watcher.wait_for_a_run(stop, exit_when_finished)
        while not joined.finished:
            _check_suits(joined.spec, inference)
            check_allowed(actor_modules(joined.spec), allowed_modules)
            with contextlib.suppress(Superseded):
                _Actor(client, watcher, telemetry, stop, inference).act_in(joined)
            joined = watcher.newest() or joined
        stop.request(FINISHED)
    except Stopped:
        pass
    finally:
        telemetry.close()
        client.close()
        watcher.thread.join(timeout=2)


def _check_suits(spec: RunSpec, inference: str | None) -> None:
    if spec.dataset:
        raise ConfigError("This run trains on a dataset. Start `headrace feed` for it.")
    if spec.actor.inference == "central" and not inference:
        raise ConfigError(
            "This run has actor.inference=central. Start `headrace inference`, and give this "
            "actor its address with --inference."
        )
    if spec.actor.inference == "local" and inference:
        raise ConfigError(
            "This run's actors choose their own actions. Leave out --inference, or give the "
            "learner actor.inference=central."
        )


@dataclass
class _Actor:
    client: Client
    watcher: Watcher
    telemetry: ActorTelemetry
    stop: Stop
    address: str | None

    def act_in(self, joined: Publication) -> None:
        """Acts until the weights are of another run or stage, or of a finished run."""
        spec = joined.spec
        ticket = retry(lambda seconds: self.client.draw_ticket(timeout=seconds), self.stop, 1.0)
        if spec.lockstep:  # the actors of one run draw tickets that follow each other
            ticket %= spec.actor.count
        env_seed, policy_seed = joined.seeds(ticket)
        log.debug("Acting in %d of %s, seed %d.", spec.actor.envs, spec.env.id, env_seed)
        if spec.spaces.policies:
            self._play_games(joined, ticket, env_seed, policy_seed)
            return
        groups = 2 if spec.actor.overlap else 1
        seeds = [env_seed, derive_seed(env_seed, spec.actor.envs)][:groups]
        with contextlib.ExitStack() as stack:
            envs = [self._open_env(stack, spec, spec.actor.envs // groups, s) for s in seeds]
            # After the environments, which may set torch's threads and seeds themselves.
            inference = self._open_inference(stack, spec, ticket, policy_seed)
            self._load(inference, joined)
            rollouts = []
            for group, env in enumerate(envs):
                count = spec.actor.envs // groups
                briefing = inference.brief(count, ticket * groups + group)
                runner = PolicyRunner(inference, spec, count, briefing.exploration)
                recorder = Recorder(spec, self.telemetry.name, count, briefing.extras)
                clock = TimeSplit(ACTOR_ACTIVITIES) if group else self.telemetry.clock
                rollouts.append(roll_out(env, runner, recorder, clock))
            steps = overlapped(rollouts) if spec.actor.overlap else rollouts[0]
            stack.callback(steps.close)
            if spec.lockstep:
                parts = (self.client, self.watcher, self.telemetry, self.stop)
                lockstep = LockstepActor(*parts, lambda new: self._load(inference, new), steps)
                lockstep.run(joined, spec.lockstep, ticket)
            else:
                sender = Sender(self.client, spec, briefing.reported, self.stop)
                stack.callback(sender.close)
                self._run_freely(joined, steps, inference, sender)

    def _play_games(
        self, joined: Publication, ticket: int, env_seed: int, policy_seed: int
    ) -> None:
        spec = joined.spec
        with contextlib.ExitStack() as stack:
            games = Games(spec.env, spec.spaces, spec.actor.envs, env_seed)
            stack.callback(games.close)
            inferences = {
                name: self._open_inference(stack, own, ticket, derive_seed(policy_seed, place))
                for place, (name, own) in enumerate(spec.policies.items())
            }
            lineup = Lineup(spec, inferences, policy_seed)
            self._load(lineup, joined)
            sender = Sender(self.client, spec, range(0), self.stop)
            stack.callback(sender.close)
            telemetry = self.telemetry
            rounds = roll_out_games(games, lineup, spec, ticket, telemetry.name, telemetry.clock)
            self._run_freely(joined, rounds, lineup, sender)

    def _open_env(
        self, stack: contextlib.ExitStack, spec: RunSpec, count: int, seed: int
    ) -> VectorEnv:
        env = stack.enter_context(contextlib.closing(make_env(spec.env, count, seed)))
        if found := env.spaces.difference(spec.spaces, "here", "in the learner"):
            raise ConfigError(f"{spec.env.id} has other spaces than the learner's: {found}.")
        return env

    def _open_inference(
        self, stack: contextlib.ExitStack, spec: RunSpec, ticket: int, seed: int
    ) -> "LocalInference | RemoteInference":
        if self.address:
            client = InferenceClient(self.address, like=self.client)
            remote = RemoteInference(client, spec.first_version, self.watcher, self.stop)
            return stack.enter_context(contextlib.closing(remote))
        from ..agents.local_inference import LocalInference

        return LocalInference.for_run(spec, ticket, seed)

    def _load(self, inference: Loadable, weights: Publication) -> None:
        telemetry = self.telemetry
        telemetry.clock.begin("other")
        inference.load(weights.tensors, weights.version)
        telemetry.clock.updates += 0 < telemetry.version < weights.version
        telemetry.version = weights.version

    def _run_freely(
        self,
        joined: Publication,
        steps: Iterator[tuple[Step | Round, Finished | None]],
        inference: Loadable,
        sender: Sender,
    ) -> None:
        telemetry = self.telemetry
        unroll = None
        while True:
            self.stop.check()
            newest = self.watcher.newest()
            if newest and newest.version != telemetry.version:
                if newest.finished or newest.spec != joined.spec:
                    return
                self._load(inference, newest)
            is_held_back = sender.is_held_back()
            if unroll or is_held_back:  # steps taken for a full table would only grow stale
                is_full = is_held_back and telemetry.is_heard
                telemetry.clock.begin("table_full" if is_full else "sending")
                if sender.is_idle() and unroll:
                    sender.send(unroll)
                    unroll = None
            else:
                step, unroll = next(steps)
                telemetry.count(step)
