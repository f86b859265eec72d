"""`headrace serve`: answers outside simulators with a trained policy."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from ..actor.rollout import Rollout
from ..actor.seating import Seating
from ..agents.inference import PolicyRunner
from ..agents.local_inference import LocalInference, decode_weights
from ..agents.spec import ActorConfig, RunSpec
from ..core.errors import ConfigError, DeadlineError, HeadraceError
from ..core.protocol import split_address
from ..core.settings import Raw, group_of, validate
from ..core.spaces import EnvConfig
from ..core.stopping import Stop, retry
from ..core.vitals import Reading, Vitals
from ..evaluation.policy import restore_policy, select_policy
from ..nets.devices import choose_device
from ..replay.access import SimulatorAccess
from ..runs.checkpoints import Checkpoint, find_checkpoint
from ..runs.folder import CONFIG, checkpoints_in
from ..runs.remote import is_url, readable
from .policy_service import PolicyServer

log = logging.getLogger(__name__)

_CHANGEABLE = (
    *("env.max_simulators", "env.max_steps_per_second", "env.timeout_seconds"),
    *("actor.device", "actor.threads"),
)
_FOLLOW_SECONDS = 2.0
_FOLLOW_URL_SECONDS = 30.0
_FOLLOW_BACKOFF = 50
"""Looking for a new checkpoint may take only 1/50 of the time, since it delays answers."""
_STUCK_SECONDS = 60.0


@dataclass(frozen=True)
class Serving:
    """This class holds what `headrace serve` is asked for."""

    location: str
    """The location is the run's folder or URL."""
    checkpoint: str
    follows: bool
    greedy: bool
    policy: str | None
    """In a game with several policies, this names one of them or one of its agents."""
    listen: str
    access: SimulatorAccess
    changes: Raw
    """These are the settings that were given with `--set`."""

    def read(self) -> Checkpoint:
        found = find_checkpoint(readable(self.location), self.checkpoint)
        return select_policy(found, self.policy, "--policy")


def serve(wanted: Serving, stop: Stop, vitals: Vitals, ready: Callable[[str], None]) -> None:
    """Serves until `stop`. Calls `ready` with the address once simulators can connect."""
    if wanted.follows and wanted.checkpoint.isdecimal():
        raise ConfigError("--follow needs a checkpoint that can change: --checkpoint best or last.")
    _check_changeable(wanted.changes)
    wanted.access.check(split_address(wanted.listen)[0])
    if wanted.follows:
        _wait_for_a_checkpoint(wanted.location, stop)
    checkpoint = wanted.read()
    spec = checkpoint.state.spec
    config = validate(EnvConfig, spec.env.model_dump() | group_of(wanted.changes, "env"), "env")
    actor = validate(ActorConfig, group_of(wanted.changes, "actor"), "actor")
    torch.set_num_threads(actor.threads or 1)
    device = choose_device(actor.device, "actor.device")
    inference = LocalInference(restore_policy(checkpoint, str(device)))
    weights = _Weights(wanted, checkpoint, inference)
    copies = config.max_simulators
    seating = Seating(spec.spaces, copies, {"": PolicyRunner(inference, spec, copies)}, seed=0)
    unread = spec.network.critic_parts(spec.spaces)
    server = PolicyServer(spec.spaces, config, wanted.listen, wanted.access, unread)
    with contextlib.closing(server):
        rollout = Rollout(server.simulators, seating, greedy=wanted.greedy)
        vitals.read = lambda: (*server.readings(), *weights.readings())
        vitals.is_ready = True
        if wanted.follows:
            threading.Thread(target=weights.follow, name="follower", daemon=True).start()
        ready(server.address)
        while not stop:
            vitals.alive_until = time.monotonic() + _STUCK_SECONDS
            rollout.step()
        vitals.is_ready = False


def _wait_for_a_checkpoint(location: str, stop: Stop) -> None:
    """Waits while the location holds a run that has written no checkpoint yet."""

    def attempt(seconds: float) -> None:
        folder = readable(location, weights=False)
        if (folder / CONFIG).exists() and not checkpoints_in(folder):
            time.sleep(seconds)
            raise DeadlineError.after(seconds, "the run's first checkpoint")

    retry(attempt, stop, _FOLLOW_SECONDS, report_after=0.5)


def _check_changeable(changes: Raw) -> None:
    names = (f"{group}.{key}" for group in changes for key in group_of(changes, group) or [""])
    if set(names).difference(_CHANGEABLE):
        raise ConfigError(f"Here --set changes only {', '.join(_CHANGEABLE)}.")


class _Weights:
    """This class knows which checkpoint is served, and swaps in others between two actions."""

    def __init__(self, wanted: Serving, first: Checkpoint, inference: LocalInference) -> None:
        self._wanted = wanted
        self._inference = inference
        self._spec = first.state.spec
        self._note_served(first)

    def _note_served(self, checkpoint: Checkpoint) -> None:
        self._counters = checkpoint.state.counters
        is_remote = is_url(self._wanted.location)
        shown = Path(*checkpoint.path.parts[-2:]) if is_remote else checkpoint.path
        log.info("Serving %s.", shown)

    def follow(self) -> None:
        """Looks for another checkpoint now and then. If that fails, the last one stays in use."""
        period = _FOLLOW_URL_SECONDS if is_url(self._wanted.location) else _FOLLOW_SECONDS
        took = 0.0
        while True:
            time.sleep(max(period, _FOLLOW_BACKOFF * took))
            started = time.thread_time()
            try:
                self._load(self._wanted.read())
            except (HeadraceError, OSError, ValueError) as error:
                log.warning("Keeping the checkpoint that is served: %s", error)
            took = time.thread_time() - started

    def _load(self, checkpoint: Checkpoint) -> None:
        if checkpoint.state.counters == self._counters:
            return
        if _policy_settings(checkpoint.state.spec) != _policy_settings(self._spec):
            raise ConfigError(f"{checkpoint.path} has other spaces, or another network or agent.")
        self._inference.load(decode_weights(checkpoint.tensors["policy"]), version=0)
        self._note_served(checkpoint)

    def readings(self) -> Iterator[Reading]:
        meaning = "The steps that the served checkpoint was trained on."
        yield Reading("headrace_served_checkpoint_steps", meaning, self._counters.steps)


def _policy_settings(spec: RunSpec) -> object:
    return (spec.spaces, spec.network.shaping(), spec.env.frame_stack, spec.agent_type)
