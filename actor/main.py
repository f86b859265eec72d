"""The life of an actor: it joins whatever run the replay server has, until that has finished."""

import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Protocol

from ..agents.inference import Policies
from ..agents.spec import Lockstep, RunSpec, actor_modules, check_allowed
from ..client import Client
from ..client.fleet import draw_consecutive_ticket
from ..client.inference import InferenceClient
from ..core.errors import ConfigError
from ..core.stopping import Stop, Stopped, retry
from ..core.system import lower_priority
from ..core.vitals import Reading, Vitals
from ..envs.factory import make_envs
from ..envs.rows import Environments
from ..envs.simulators import Simulators
from ..envs.workers import Waiting
from ..envs.wrappers import Wrapped
from .backlog import Backlog
from .remote_policies import RemotePolicies
from .rollout import Experience, TrainingRollout
from .sender import LockstepSender, Sender
from .telemetry import ActorTelemetry
from .watcher import FINISHED, Publication, Superseded, Watcher

log = logging.getLogger(__name__)

_SENT_TOGETHER = 4
"""The fewest trajectories worth a round trip to replay. Waiting for more would let them age."""
_MIN_WAITING_SECONDS = 0.5
_LAST_NEWS_SECONDS = 0.5
"""An actor that is stopped waits this long to learn whether that is because the run finished."""


class SimulatorServer(Protocol):
    """This server takes the calls of outside simulators. `inference.policy_service` has it."""

    simulators: Simulators

    def readings(self) -> Iterator[Reading]: ...

    def close(self, is_finished: bool) -> None: ...


def run_actor(
    client: Client,
    allowed_modules: Collection[str],
    exit_when_finished: bool,
    stop: Stop,
    vitals: Vitals,
    listen: Callable[[RunSpec], SimulatorServer],
    inference: str | None = None,
    simulator: Wrapped | None = None,
) -> None:
    """Acts for one run after another, until one finishes or the process is asked to stop.

    `exit_when_finished` also ends it if the run had finished before this actor came. With the
    address of an `inference` role, it imports no torch and fetches no weights. A `simulator` has
    already been built for the first stage of the run that it will join. For a run with
    `env.id: remote`, it calls `listen`.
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
                _Actor(client, watcher, telemetry, stop, inference, listen).act_in(
                    joined, simulator
                )
            simulator = None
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
    listen: Callable[[RunSpec], SimulatorServer]

    def act_in(self, joined: Publication, simulator: Wrapped | None) -> None:
        """Acts until the weights are of another run or stage, or of a finished run."""
        spec = joined.spec
        ticket = self._draw_ticket(spec)
        env_seed, policy_seed = joined.seeds(ticket)
        log.debug("Acting in %d of %s, seed %d.", spec.actor.envs, spec.env.id, env_seed)
        with contextlib.ExitStack() as stack:
            if spec.env.is_remote:  # simulators must not find a server before it can answer
                self._open_policies(stack, joined, ticket, policy_seed)
                backlog = stack.enter_context(contextlib.closing(Backlog(self.client, spec)))
                server = self.listen(spec)
                stack.callback(self._close_server, server)
                self._begin_rollout(spec, server.simulators, ticket, policy_seed)
                self._answer_simulators(spec, server, backlog)
                return
            envs = stack.enter_context(contextlib.closing(_make_envs(spec, env_seed, simulator)))
            if envs.copies != spec.actor.envs:
                raise ConfigError(
                    f"{spec.env.id} built {envs.copies} copies, and actor.envs is "
                    f"{spec.actor.envs}. Make them equal."
                )
            # After the environments, which may set torch's threads and seeds themselves.
            self._open_policies(stack, joined, ticket, policy_seed)
            self._begin_rollout(spec, envs, ticket, policy_seed)
            if spec.lockstep:
                self._run_in_lockstep(joined, spec.lockstep, ticket)
            else:
                self._run_freely(joined)

    def _draw_ticket(self, spec: RunSpec) -> int:
        """Returns a number of this actor's own. In lockstep, that is its slot in each batch."""
        if spec.lockstep:
            draw = functools.partial(draw_consecutive_ticket, self.client)
            return retry(draw, self.stop, 1.0) % spec.actor.count
        return retry(lambda seconds: self.client.draw_ticket(timeout=seconds), self.stop, 1.0)

    def _open_policies(
        self, stack: contextlib.ExitStack, joined: Publication, ticket: int, seed: int
    ) -> None:
        spec = joined.spec
        if self.address:
            client = InferenceClient(self.address, like=self.client)
            remote = RemotePolicies(client, spec.first_version, self.watcher, self.stop)
            self._policies: Policies = stack.enter_context(contextlib.closing(remote))
        else:
            from ..agents.local_inference import LocalPolicies
            from ..nets.fused import allow_kernel

            allow_kernel(at_once=bool(spec.lockstep))
            self._policies = LocalPolicies(spec, ticket, seed, kept_members=1)
        self._load(joined)

    def _begin_rollout(self, spec: RunSpec, envs: Environments, ticket: int, seed: int) -> None:
        telemetry = self.telemetry
        self._rollout = TrainingRollout(
            spec, envs, self._policies, ticket, seed, telemetry.name, telemetry.clock
        )

    def _load(self, weights: Publication) -> None:
        telemetry = self.telemetry
        telemetry.clock.begin("other")
        self._policies.load(weights.tensors, weights.version)
        telemetry.clock.updates += 0 < telemetry.version < weights.version
        telemetry.version = weights.version

    def _step(self) -> None:
        self.telemetry.env_failures += len(self._rollout.step().failed)

    def _run_freely(self, joined: Publication) -> None:
        """Steps with the newest weights, for as long as replay has room for the trajectories."""
        telemetry = self.telemetry
        enough = min(_SENT_TOGETHER, joined.spec.actor.envs)
        with contextlib.closing(Sender(self.client, joined.spec, self.stop)) as sender:
            while True:
                self.stop.check()
                newest = self.watcher.newest()
                if newest and newest.version != telemetry.version:
                    if newest.finished or newest.spec != joined.spec:
                        return
                    self._load(newest)
                has_enough = len(self._rollout) >= enough
                is_held_back = sender.is_held_back()
                if has_enough or is_held_back:  # steps taken for a full table would only grow stale
                    is_full = is_held_back and telemetry.is_acknowledged
                    telemetry.clock.begin("table_full" if is_full else "sending")
                    if sender.is_idle() and has_enough:
                        self._yield_if_ahead()
                        sender.send(self._rollout.take())
                else:
                    self._step()

    def _yield_if_ahead(self) -> None:
        """Lets a learner on this machine have the cores first, if this actor mostly waits for it.

        The actor then runs in the gaps between the learner's parallel work, instead of stalling it.
        """
        seconds = self.telemetry.clock.seconds()
        waiting = seconds["table_full"] + seconds["sending"]
        if waiting > max(_MIN_WAITING_SECONDS, seconds["inference"] + seconds["environment"]):
            lower_priority()

    def _answer_simulators(self, spec: RunSpec, server: SimulatorServer, backlog: Backlog) -> None:
        """Answers with the newest weights, whatever becomes of the learner and of replay."""
        names = server.simulators.names
        self.telemetry.read_server = lambda: (*server.readings(), *backlog.readings())
        while True:
            self.stop.check()
            newest = self.watcher.newest()
            if newest and newest.version != self.telemetry.version:
                if newest.finished or not spec.is_resumed_by(newest.spec):
                    return
                backlog.note_weights(newest.spec, newest.version)
                self._load(newest)
            self._step()
            trajectories, episodes = self._rollout.take()
            named = [each._replace(producer=names[each.row]) for each in trajectories]
            backlog.add(Experience(named, episodes))

    def _close_server(self, server: SimulatorServer) -> None:
        self.telemetry.read_server = tuple
        server.close(self.watcher.has_finished(_LAST_NEWS_SECONDS if self.stop else 0))

    def _run_in_lockstep(self, joined: Publication, lockstep: Lockstep, slot: int) -> None:
        """Plays this actor's own rows of every batch, as `learner.fixed_lag` asks.

        The learner cannot make an update without them. So an actor that holds its rows back until
        it has the weights that will train on them never misses a version, however slow it is.
        """
        sender = LockstepSender(self.client, joined.spec, lockstep, slot, self.stop)

        def play() -> None:
            while len(self._rollout) < sender.count:
                self.stop.check()
                self._step()

        with contextlib.closing(sender):
            while True:
                if lockstep.lag:
                    play()
                self.telemetry.clock.begin("table_full")
                newest = self.watcher.wait_for(joined.version + sender.batches_sent, self.stop)
                if newest.finished or newest.spec != joined.spec:
                    return
                self._load(newest)
                play()
                self.telemetry.clock.begin("sending")
                sender.send(self._rollout.take(sender.count))


def _make_envs(spec: RunSpec, seed: int, simulator: Wrapped | None) -> Environments:
    if simulator and spec.stage:  # a resumed run has gone on to other arguments
        simulator.env.close()
        simulator = None
    config = spec.env.model_copy(update={"processes": spec.actor.processes(spec.env)})
    waiting: Waiting = "all" if spec.lockstep else "half" if spec.actor.overlap else "first"
    return make_envs(
        config,
        spec.spaces,
        spec.actor.envs,
        seed,
        waiting=waiting,
        keeps_tensors=spec.actor.inference == "local",
        simulator=simulator,
    )
