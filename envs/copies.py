"""Copies of an environment that are stepped one after another, each rebuilt alone if it fails."""

import abc
import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ..core.errors import ConfigError
from ..core.seeding import seed_everything
from ..core.spaces import EnvConfig, Spaces
from ..core.stopping import keeping_handlers
from . import sentry
from .failures import FAILURES, FAIR_STEPS, FailureCounter, Report, Watchdog, raise_unless_failure
from .names import derive_seed
from .rows import Environments
from .wrappers import Wrapped


@dataclass(frozen=True)
class EnvRequest:
    """Says which copies of an environment a process should build."""

    config: EnvConfig
    spaces: Spaces | None
    """The spaces that the copies must have, if those are known."""
    copies: range
    """The copies' numbers among all of an actor's, which decide their seeds."""
    seed: int
    rendering: bool = False
    is_replacement: bool = False
    """True if such copies have worked before, so that the settings are not to blame for errors."""
    keeps_tensors: bool = False
    """True if observations that come as tensors should stay on their device."""
    is_inspection: bool = False
    """True if only the spaces are wanted. One copy then does, unless the simulator is batched.

    With no `copies`, a batched simulator then has its default number.
    """
    simulator: Wrapped | None = None
    """A batched simulator that an inspection has already built with these settings."""

    @property
    def separate_copies(self) -> range:
        """Returns the copies to build, where each is an environment of its own."""
        return range(1) if self.is_inspection else self.copies

    def check_spaces(self, found: Spaces) -> None:
        if self.spaces and (difference := found.difference(self.spaces, "here", "in the run")):
            raise ConfigError(f"{self.config.id} has other spaces than the run: {difference}.")


class Copy:
    """One copy of an environment, through all its rebuilds."""

    def __init__(self, index: int, seeds: Iterator[int], rendering: bool) -> None:
        self.index = index
        self.seeds = seeds
        self.rendering = rendering and index == 0
        self.env: Any = None
        self.wrapped: Wrapped
        self.steps_since_built = 0
        self.has_finished_an_episode = False


CopyT = TypeVar("CopyT", bound=Copy)


class Copies(Environments, Generic[CopyT]):
    """Builds, resets and rebuilds the copies. A subclass steps them."""

    def __init__(
        self, request: EnvRequest, copies: list[CopyT], watchdog: Watchdog, report: Report
    ) -> None:
        self._config = request.config
        self.copies = len(copies)
        self._copies = copies
        self._watchdog = watchdog
        self._owner = os.getpid()
        self._failure_counter = FailureCounter(request.config.id, report)
        self._settings_work = request.is_replacement

    @abc.abstractmethod
    def _build(self, copy: CopyT) -> Any:
        """Returns a new environment to step, and sets `copy.wrapped`."""

    @abc.abstractmethod
    def _reset(self, copy: CopyT, seed: int | None) -> None: ...

    @property
    def wrapped(self) -> Wrapped:
        """Returns the first copy."""
        return self._copies[0].wrapped

    def restart(self, seed: int) -> None:
        """Drops the episodes that are going on, and has the next step begin new ones."""
        for copy in self._copies:
            with self._watchdog.building():
                self._reset(copy, seed + copy.index)

    def close(self) -> None:
        for copy in self._copies:
            self._close(copy)
        self._watchdog.close()

    def _start(self, copy: CopyT) -> None:
        """Builds and resets a copy, as often as that takes or until it has failed too often."""
        while True:
            try:
                # A simulator may start at its first reset, and may draw from or seed the
                # process's generators at any point. Copies must differ all the same.
                with keeping_handlers(sentry.INTERRUPT), self._watchdog.building():
                    seed = next(copy.seeds)
                    seed_everything(derive_seed(seed, 1))
                    copy.env = self._build(copy)
                    self._settings_work = True
                    seed_everything(derive_seed(seed, 2))
                    return self._reset(copy, seed)
            except FAILURES as error:
                if isinstance(error, ConfigError) and not self._settings_work:
                    raise
                self._discard(copy, error)

    def _refuse_shared_copies(self) -> None:
        if len({id(copy.wrapped.base) for copy in self._copies}) < self.copies:
            raise ConfigError(
                f"{self._config.id} gives the same object each time, and copies cannot share one. "
                "Have it build a new environment, or set actor.envs to 1."
            )

    def _next_episode(self, copy: CopyT) -> bool:
        """Resets a copy whose episode has ended. Returns false if that took a rebuild."""
        self._failure_counter.clear()
        copy.has_finished_an_episode = True
        try:
            with self._watchdog:
                self._reset(copy, None)
        except FAILURES as error:
            self._rebuild(copy, error)
            return False
        return True

    def _rebuild(self, copy: CopyT, error: BaseException) -> None:
        self._discard(copy, error)
        self._start(copy)

    def _discard(self, copy: CopyT, error: BaseException) -> None:
        raise_unless_failure(error, self._owner)
        if copy.has_finished_an_episode or copy.steps_since_built >= FAIR_STEPS:
            self._failure_counter.clear()
        self._close(copy)
        self._failure_counter.add_error(copy, error)

    def _close(self, copy: CopyT) -> None:
        env, copy.env = copy.env, None
        copy.steps_since_built = 0
        copy.has_finished_an_episode = False
        if env is not None:
            with contextlib.suppress(*FAILURES), self._watchdog:
                env.close()
