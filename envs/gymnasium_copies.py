"""Steps copies of a single-agent Gymnasium environment. Every copy is a row of every step."""

import contextlib
import importlib.util
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.error import DependencyNotInstalled
from gymnasium.vector import AutoresetMode

from ..core.codec import Array
from ..core.errors import ConfigError
from ..core.imports import install_command
from ..core.spaces import MaskSource, Spaces
from .conversion import MASK_KEY, Conversion, final_observation, image_of, numbers_in
from .copies import Copies, Copy, EnvRequest
from .describe import describe
from .failures import FAILURES, OldGymError, Report, Watchdog, explaining
from .gymnasium_env import Builder, is_game
from .layout import interpret
from .names import derive_seed
from .rows import NO_OUTCOMES, Arrays, Episode, Outcomes, ReturnCounter, Rows, Step
from .vector import is_batched
from .wrappers import Wrapped


class OtherKind(BaseException):
    """The first copy has turned out to be a batched simulator or a game. That is no failure."""

    def __init__(self, wrapped: Wrapped) -> None:
        self.wrapped = wrapped


class _GymCopy(Copy):
    observation: Any = None
    info: Mapping[str, Any]
    mask: Any = None


class GymnasiumCopies(Copies[_GymCopy]):
    def __init__(
        self, builder: Builder, request: EnvRequest, watchdog: Watchdog, report: Report
    ) -> None:
        copies = []
        for index, number in enumerate(request.separate_copies):
            own_seed = itertools.repeat(derive_seed(request.seed, number))
            seeds = map(derive_seed, own_seed, itertools.count())
            copies.append(_GymCopy(index, seeds, request.rendering))
        super().__init__(request, copies, watchdog, report)
        self._ids = np.arange(len(copies))
        self._returns = ReturnCounter(len(copies))
        self._actions: Sequence[Any] = ()
        self._mask_source: MaskSource | None = None
        self._builder = builder
        with contextlib.ExitStack() as unless_ready:
            for copy in copies:
                unless_ready.callback(self._close, copy)
            self.spaces = self._start_and_describe(copies[0])
            request.check_spaces(self.spaces)
            self._convert = Conversion(self.spaces)
            for copy in copies[1:]:
                self._start(copy)
            self._refuse_shared_copies()
            self._observe()
            if request.rendering:
                self._check_rendering()
            unless_ready.pop_all()

    def restart(self, seed: int) -> None:
        super().restart(seed)
        self._actions = ()
        self._returns = ReturnCounter(self.copies)
        self._observe()

    def send(self, policy: str, ids: Array, actions: Arrays) -> None:
        self._actions = self._convert.actions(actions)

    def receive(self) -> Step:
        if not self._actions:
            return Step({"": Rows(self._ids, self._observations, NO_OUTCOMES)})
        count = len(self._copies)
        watchdog = self._watchdog
        rewards = np.zeros(count, np.float32)
        terminated, truncated = np.zeros((2, count), np.bool_)
        last_observations: dict[int, Arrays] = {}
        infos = {}
        unwrapped_totals = {}
        failed = []
        for i, (copy, action) in enumerate(zip(self._copies, self._actions, strict=True)):
            try:
                with watchdog:
                    copy.observation, rewards[i], is_terminal, is_cut, info = copy.env.step(action)
                    copy.steps_since_built += 1
                    if self._mask_source and not is_terminal:
                        copy.mask = self._read_mask(copy, info)
                    if not (is_terminal or is_cut):
                        continue
            except FAILURES as error:
                self._refuse_old_gym(copy, action, error)
                rewards[i] = 0
                truncated[i] = True
                self._rebuild(copy, error)
                failed.append(i)
                continue
            (terminated if is_terminal else truncated)[i] = True
            infos[i] = numbers_in(info)
            unwrapped_totals[i] = copy.wrapped.unwrapped_return()
            if (last := self._last_observation(copy, info)) is not None:
                last_observations |= self._convert.last_observations(
                    [i], [last], [copy.mask], bool(is_terminal)
                )
            if not self._next_episode(copy):
                failed.append(i)
        outcomes = Outcomes(self._ids, rewards, terminated, truncated, last_observations)
        rows = Rows(self._ids, self._observe(), outcomes)
        return Step(
            {"": rows}, self._returns.add(outcomes, infos, failed, unwrapped_totals), failed
        )

    def unfinished(self) -> list[Episode]:
        episodes = zip(self._returns.unfinished(), self._copies, strict=True)
        return [e._replace(unwrapped_total=copy.wrapped.unwrapped_return()) for e, copy in episodes]

    def render(self) -> Array:
        env = self._copies[0].env
        if env.render_mode != "rgb_array":
            return image_of(self._observations, self.spaces)
        with self._watchdog.building():  # the first frame may have to start a graphics driver
            return np.array(env.render(), np.uint8)[..., :3]

    def _build(self, copy: _GymCopy) -> Any:
        copy.wrapped = self._builder.build(copy.rendering)
        if is_game(copy.wrapped.env) or is_batched(copy.wrapped.env):
            raise OtherKind(copy.wrapped)
        return copy.wrapped.env

    def _reset(self, copy: _GymCopy, seed: int | None) -> None:
        match copy.env.reset(seed=seed):
            case (observation, Mapping() as info):
                copy.observation, copy.info = observation, info
            case _:
                raise OldGymError.of(self._config.id, "reset must return (observation, info)")
        copy.mask = self._read_mask(copy, copy.info)
        copy.wrapped.begin_episode()  # a wrapper may step during a reset

    def _last_observation(self, copy: _GymCopy, info: Mapping[str, Any]) -> Any:
        """Returns an episode's last observation, or None. Some environments have already reset."""
        if (final := final_observation(info)) is not None:
            return final if copy.wrapped.shows_own_observation(copy.observation) else None
        has_reset = copy.env.metadata.get("autoreset_mode") == AutoresetMode.SAME_STEP
        return None if has_reset else copy.observation

    def _observe(self) -> Arrays:
        self._observations = self._convert.observations(
            [copy.observation for copy in self._copies], [copy.mask for copy in self._copies]
        )
        return self._observations

    def _read_mask(self, copy: _GymCopy, info: Mapping[str, Any]) -> Any:
        if self._mask_source == "method":
            return copy.env.get_wrapper_attr("action_masks")()
        return info.get(MASK_KEY) if self._mask_source == "info" else None

    def _start_and_describe(self, copy: _GymCopy) -> Spaces:
        """Starts a copy and returns its spaces. Only a reset shows whether `info` has a mask."""
        self._start(copy)
        config = self._config
        env = copy.env
        source: MaskSource | None = None
        if MASK_KEY in copy.info:
            source = "info"
        elif env.has_wrapper_attr("action_masks"):
            source = "method"
        actions = copy.wrapped.unclipped(env.action_space)
        spaces = describe(env.observation_space, actions, config.action_masks, source)
        spaces = interpret(spaces, config)
        self._mask_source = spaces.mask_source
        with explaining(f"Reading the action mask of {config.id}"), self._watchdog.building():
            copy.mask = self._read_mask(copy, copy.info)
        return spaces.model_copy(update={"normalized": tuple(sorted(copy.wrapped.normalized))})

    def _refuse_old_gym(self, copy: _GymCopy, action: Any, error: BaseException) -> None:
        """Raises if a first step failed because it gave the four values of the old Gym."""
        values = 0
        if isinstance(error, ValueError) and not copy.steps_since_built:
            with contextlib.suppress(*FAILURES), self._watchdog:
                values = len(copy.env.unwrapped.step(action))
        if values == 4:
            problem = "step must return 5 values, with terminated and truncated in place of done"
            raise OldGymError.of(self._config.id, problem) from error

    def _check_rendering(self) -> None:
        try:
            with explaining(f"Rendering {self._config.id}"):
                self.render()
        except ConfigError as error:
            lacks_module = isinstance(error.__cause__, DependencyNotInstalled | ImportError)
            if lacks_module and not importlib.util.find_spec("pygame"):
                raise ConfigError(
                    f"Rendering needs pygame. Install it with: {install_command('video')}"
                ) from None
            raise
