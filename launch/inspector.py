"""Finds the spaces of a user's environment in a child process, where its code can do no harm.

A batched simulator may take minutes to build. So the child keeps it, and can go on as an actor.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ..core.child import Child, Patience
from ..core.errors import ConfigError, HeadraceError
from ..core.objects import current_objects
from ..core.spaces import SECONDS_TO_BUILD, EnvConfig, Spaces
from ..core.stopping import Stop
from ..envs import sentry
from ..envs.names import user_modules
from .commands import events_of, start_command
from .display import say

_SECONDS_TO_CLOSE = 2.0


class ActorOrder(NamedTuple):
    """This message has an inspecting child go on as an actor. It holds that command's flags."""

    replay: str
    allowed_modules: list[str]
    inference: str | None


class Inspector:
    """An inspector is what `resolve` calls for an environment's spaces."""

    def __init__(self, stop: Stop, actor_variables: Mapping[str, str] | None = None) -> None:
        """With the variables of a run's actors, it keeps the first batched simulator for them."""
        self._stop = stop
        self._variables = actor_variables
        self._kept: Child | None = None

    def __call__(self, config: EnvConfig, copies: int | None, seed: int) -> Spaces:
        is_registered_by_caller = config.id in current_objects().registrations
        if not (user_modules(config) or config.processes or is_registered_by_caller):
            from ..envs.factory import find_spaces

            return find_spaces(config, copies, seed)
        patience = Patience(config.timeout_seconds + 2 * SECONDS_TO_BUILD, config.timeout_seconds)
        child = start_command("actor", ["inspect", "actor"], self._variables or {}, patience)
        try:
            child.send((config, copies, seed))
            spaces = self._await_spaces(child, config)
            if spaces.batched_copies and self._variables and not self._kept:
                self._kept = child
        finally:
            if child is not self._kept:
                self._end(child)
        return spaces

    def take_actor(self, order: ActorOrder) -> Child | None:
        """Has the child that holds a simulator start acting, and returns it, if there is one."""
        child, self._kept = self._kept, None
        if child:
            child.send(order)
        return child

    def close(self) -> None:
        child, self._kept = self._kept, None
        if child:
            self._end(child)

    def _end(self, child: Child) -> None:
        child.terminate()
        child.kill(after_seconds=0 if self._stop else _SECONDS_TO_CLOSE)

    def _await_spaces(self, child: Child, config: EnvConfig) -> Spaces:
        while True:
            self._stop.check()
            why_lost = child.why_lost()
            for kind, value in events_of(child):
                if kind == "inspected":
                    spaces: Spaces = value
                    return spaces
                if kind == "failed":
                    raise (ConfigError if value.status == 2 else HeadraceError)(value.message)
                if kind == "output":
                    say(value, error=True)
            if why_lost:
                if child.status in (None, sentry.END):
                    why_lost = "hung (env.timeout_seconds)"
                raise HeadraceError(f"Building {config.id} ended its process, which {why_lost}.")
            Child.wait_for_any([child])
