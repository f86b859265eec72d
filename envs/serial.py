"""Gymnasium environments stepped one after another, each rebuilt alone if it fails."""

import contextlib
import importlib.util
import itertools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.errors import ConfigError
from ..core.imports import install_command
from ..core.seeding import seed_everything
from ..core.spaces import EnvConfig, MaskSource, Spaces
from ..core.stopping import keeping_handlers
from . import sentry
from .conversion import MASK_KEY, Conversion, numbers_in
from .describe import describe
from .failures import (
    FAILURES,
    FAIR_STEPS,
    Report,
    Strikes,
    Watchdog,
    explaining,
    raise_unless_failure,
)
from .gymnasium_env import Env, OldGymError, build, find_spec
from .names import derive_seed
from .pictures import picture_of
from .vector import Array, Arrays, Step, row_of
from .wrapper_state import wrapper_warnings


class _Slot:
    """One environment, through all its rebuilds."""

    def __init__(self, seed: int, rendering: bool) -> None:
        self.seeds = (derive_seed(seed, life) for life in itertools.count())
        self.rendering = rendering
        self.env: Any = None
        self.observation: Any = None
        self.mask: Any = None
        self.steps, self.finished = 0, False
        """Since it was built: its steps, and whether it has finished an episode."""


class SerialEnvs:
    """Environments that are stepped in turn.

    Given `spaces`, these replace environments that worked, so the settings are not to blame.
    """

    def __init__(
        self,
        config: EnvConfig,
        seeds: list[int],
        rendering: bool,
        watchdog: Watchdog,
        report: Report,
        spaces: Spaces | None = None,
    ) -> None:
        self._config = config
        self._owner = os.getpid()
        self._watchdog = watchdog
        self._strikes = Strikes(config.id, report)
        self._slots = [_Slot(seed, rendering and i == 0) for i, seed in enumerate(seeds)]
        self._settings_work = spaces is not None
        with contextlib.ExitStack() as unless_ready:
            unless_ready.callback(self.close)
            if spaces is None:
                self._mask_source: MaskSource | None = None
                spaces = self._discover(self._slots[0])
            self.spaces = spaces
            self._mask_source = spaces.mask_source
            self._convert = Conversion(spaces)
            for slot in self._slots:
                if slot.env is None:
                    self._start(slot)
            self._observe()
            if rendering:
                self._check_rendering()
            unless_ready.pop_all()

    def reset(self) -> Arrays:
        for slot in self._slots:
            if slot.steps:  # otherwise it still stands at its seeded start
                self._restart(slot)
        return self._observe()

    def step(self, actions: Arrays) -> Step:
        count = len(self._slots)
        watchdog = self._watchdog
        rewards = np.zeros(count, np.float32)
        terminated = np.zeros(count, np.bool_)
        truncated = np.zeros(count, np.bool_)
        finals = {}
        infos = {}
        failed = []
        pairs = zip(self._slots, self._convert.actions(actions), strict=True)
        for i, (slot, action) in enumerate(pairs):
            try:
                with watchdog:
                    slot.observation, rewards[i], ended, cut, info = slot.env.step(action)
                    slot.steps += 1
                    if self._mask_source and not ended:
                        slot.mask = self._mask(slot.env, info)
                    if not (ended or cut):
                        continue
            except FAILURES as error:
                rewards[i] = 0
                truncated[i] = True
                finals[i] = row_of(self._observations, i)
                self._discard(slot, error)
                self._start(slot)
                failed.append(i)
                continue
            self._strikes.clear()
            slot.finished = True
            infos[i] = numbers_in(info)
            if ended:
                terminated[i] = True
            else:
                truncated[i] = True
                finals[i] = row_of(self._convert.observation(slot.observation, slot.mask), 0)
            if not self._restart(slot):
                failed.append(i)
        ends = (terminated, truncated, finals, tuple(failed))
        return Step(self._observe(), rewards, *ends, infos=infos)

    def wrapper_warnings(self) -> list[str]:
        """Call it only before closing, since it disturbs an episode."""
        with contextlib.suppress(*FAILURES), self._watchdog:  # training will report those
            return list(wrapper_warnings(self._slots[0].env))
        return []

    def render(self) -> Array:
        env = self._slots[0].env
        if env.render_mode != "rgb_array":
            return picture_of(self._observations, self.spaces)
        with self._watchdog.building():  # the first picture may have to start a graphics driver
            return np.array(env.render(), np.uint8)[..., :3]

    def close(self) -> None:
        for slot in self._slots:
            self._close(slot)
        self._watchdog.close()

    def _observe(self) -> Arrays:
        self._observations = self._convert.observations(
            [slot.observation for slot in self._slots], [slot.mask for slot in self._slots]
        )
        return self._observations

    def _mask(self, env: Env, info: Mapping[str, Any]) -> Any:
        if self._mask_source == "method":
            return env.get_wrapper_attr("action_masks")()
        return info.get(MASK_KEY) if self._mask_source == "info" else None

    def _discover(self, slot: _Slot) -> Spaces:
        """Finds the spaces. Only a reset shows whether there is a mask in the info."""
        info = self._start(slot)
        env = slot.env
        source: MaskSource | None = None
        if MASK_KEY in info:
            source = "info"
        elif env.has_wrapper_attr("action_masks"):
            source = "method"
        spaces = describe(
            env.observation_space,
            env.action_space,
            self._config.action_masks,
            source,
            self._config.observations,
        )
        self._mask_source = spaces.mask_source
        with explaining(f"Reading the action mask of {self._config.id}"), self._watchdog.building():
            slot.mask = self._mask(env, info)
        return spaces

    def _start(self, slot: _Slot) -> dict[str, Any]:
        while True:
            try:
                # A simulator may start at its first reset, and may draw from or seed the
                # process's generators at any point. Copies must differ all the same.
                with keeping_handlers(sentry.INTERRUPT), self._watchdog.building():
                    seed = next(slot.seeds)
                    find_spec(self._config.id)  # which imports its module
                    seed_everything(derive_seed(seed, 1))
                    slot.env = build(self._config, slot.rendering)
                    self._settings_work = True
                    seed_everything(derive_seed(seed, 2))
                    return self._reset(slot, seed)
            except FAILURES as error:
                if isinstance(error, ConfigError) and not self._settings_work:
                    raise
                self._discard(slot, error)

    def _restart(self, slot: _Slot) -> bool:
        """Resets an environment. Returns false if that took a rebuild."""
        try:
            self._reset(slot)
        except FAILURES as error:
            self._discard(slot, error)
            self._start(slot)
            return False
        return True

    def _reset(self, slot: _Slot, seed: int | None = None) -> dict[str, Any]:
        with self._watchdog:
            match slot.env.reset(seed=seed):
                case (observation, Mapping() as info):
                    slot.observation = observation
                case _:
                    raise OldGymError.of(self._config.id, "reset must return (observation, info)")
            slot.mask = self._mask(slot.env, info)
            return dict(info)

    def _discard(self, slot: _Slot, error: BaseException) -> None:
        raise_unless_failure(error, self._owner)
        if isinstance(error, OldGymError):
            raise error
        if isinstance(error, ValueError) and "(expected 5, got 4)" in str(error):
            problem = "step must return 5 values, with terminated and truncated in place of done"
            raise OldGymError.of(self._config.id, problem) from error
        if slot.finished or slot.steps >= FAIR_STEPS:
            self._strikes.clear()
        self._close(slot)
        self._strikes.add_error(slot, error)

    def _close(self, slot: _Slot) -> None:
        env = slot.env
        slot.env = None
        slot.steps = 0
        slot.finished = False
        if env is not None:
            with contextlib.suppress(*FAILURES), self._watchdog:
                env.close()

    def _check_rendering(self) -> None:
        try:
            with explaining(f"Rendering {self._config.id}"):
                self.render()
        except ConfigError as error:
            if "pygame" in str(error) and not importlib.util.find_spec("pygame"):
                raise ConfigError(
                    f"Rendering needs pygame. Install it with: {install_command('video')}"
                ) from None
            raise
