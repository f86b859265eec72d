"""Steps a batched simulator with Gymnasium's interface, in any of its autoreset modes.

The simulator is a `VectorEnv`, or, as in Isaac Lab, an `Env` that holds all its copies. Its arrays
may be NumPy's, torch's or JAX's, and it gets its actions in the same kind.
"""

import contextlib
import functools
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from ..core.codec import Array
from ..core.errors import ConfigError
from ..core.spaces import MaskSource, Spaces
from .arrays import (
    copy_of,
    is_tensor,
    leaves_of,
    like,
    map_leaves,
    row_of,
    to_numpy,
    without_copying,
)
from .batched import AtariRules, BatchedEnvs, BatchedStep, copy_rows, indices
from .conversion import FINAL_KEYS, MASK_KEY, Numbers, final_observation, first_image, numbers_in
from .copies import EnvRequest
from .describe import describe
from .failures import MismatchError, Watchdog, explaining
from .layout import interpret
from .rows import Arrays, Episode, Outcomes, Rows, Step, select
from .wrappers import Wrapped

log = logging.getLogger(__name__)


def is_batched(env: Any) -> bool:
    base = getattr(env, "unwrapped", env)
    has_copies = hasattr(base, "num_envs") and hasattr(base, "single_action_space")
    return isinstance(env, VectorEnv) or has_copies


class VectorEnvs(BatchedEnvs):
    """A copy's row acts in every step, except the one in which next-step autoreset ignores it."""

    def __init__(
        self,
        wrapped: Wrapped,
        request: EnvRequest,
        seed: int,
        watchdog: Watchdog,
        rules: AtariRules | None = None,
    ) -> None:
        self.wrapped = wrapped
        self._env = wrapped.env
        self._config = request.config
        self._keeps_tensors = request.keeps_tensors
        with explaining(f"Resetting {self._config.id}"), watchdog.building():
            self._mode = self._declared_mode()
            batch, info = self._env.reset(seed=seed)
            spaces = self._describe(batch, info, request.spaces)
        count = int(self._attribute("num_envs"))
        super().__init__(wrapped.env, spaces, count, seed, watchdog, rules)
        self._first: Arrays | None = self._read(batch, info)
        self._to_simulator = functools.partial(like, example=next(leaves_of(batch)))
        self._chosen: Arrays = {}
        self._resetting = np.zeros(count, np.bool_)
        """True for the copies that will reset in the next step, and ignore their action."""
        self._has_warned = False
        if request.rendering and not self._can_render():
            first_image(spaces)  # refuses now, rather than at the first frame

    def restart(self, seed: int) -> None:
        super().restart(seed)
        self._first = None
        self._resetting[:] = False

    def send(self, policy: str, ids: Array, actions: Arrays) -> None:
        if len(ids) == self.copies:
            self._chosen = {name: values.copy() for name, values in actions.items()}
        else:  # the others repeat an action, which is ignored
            for name, values in actions.items():
                self._chosen[name][ids] = values
        self._actions = map_leaves(self._to_simulator, self._convert.batched_actions(self._chosen))

    def receive(self) -> Step:
        step = super().receive()
        _, observations, outcomes = step.rows[""]
        ignored = self._resetting
        if not len(outcomes.ids) or (self._resets_at_once and not ignored.any()):
            return step
        self._returns.skip_step(ignored)
        self._resetting = outcomes.ended & ~ignored & (not self._resets_at_once)
        outcomes = outcomes.of(~ignored)
        if self._resetting.all():  # no row would act, so the step that resets them follows at once
            rows = self.receive().rows[""]
            return Step({"": rows._replace(outcomes=outcomes)}, step.episodes)
        ids = np.flatnonzero(~self._resetting)
        acting = select(observations, ids) if self._resetting.any() else observations
        return Step({"": Rows(ids, acting, outcomes)}, step.episodes)

    def unfinished(self) -> list[Episode]:
        return [
            episode._replace(unwrapped_total=self.wrapped.unwrapped_return(episode.copy))
            for episode in super().unfinished()
        ]

    def render(self) -> Array:
        if not self._can_render():
            return super().render()
        with explaining(f"Rendering {self._config.id}"), self._watchdog.building():
            frames = self._env.render()
        image = to_numpy(frames[0] if isinstance(frames, list | tuple) else frames)
        return np.array(image[0] if image.ndim == 4 else image, np.uint8)[..., :3]

    # Describing

    def _attribute(self, name: str) -> Any:
        return getattr(self._env, name) if self._is_vector_env else self._env.get_wrapper_attr(name)

    @property
    def _is_vector_env(self) -> bool:
        return isinstance(self._env, VectorEnv)

    def _can_render(self) -> bool:
        return getattr(self.wrapped.base, "render_mode", None) == "rgb_array"

    def _declared_mode(self) -> AutoresetMode | None:
        """Returns the autoreset mode, or None for a `VectorEnv` that does not say."""
        declared = self._env.metadata.get("autoreset_mode")
        if declared is None:
            return None if self._is_vector_env else AutoresetMode.SAME_STEP
        return AutoresetMode(declared)

    def _describe(self, batch: Any, info: Mapping[str, Any], expected: Spaces | None) -> Spaces:
        config = self._config
        base = self.wrapped.base
        source: MaskSource | None = None
        if MASK_KEY in info:
            source = "info"
        elif hasattr(base, "action_masks") or (
            isinstance(base, SyncVectorEnv) and base.envs[0].has_wrapper_attr("action_masks")
        ):
            source = "method"
        if expected and not expected.mask_source:  # a policy that was trained without them
            source = None
        seen, taken = map(self._attribute, ("single_observation_space", "single_action_space"))
        spaces = interpret(
            describe(seen, self.wrapped.unclipped(taken), config.action_masks, source), config
        )
        example = without_copying(next(leaves_of(batch)))
        facts = {
            "batched_copies": int(self._attribute("num_envs")),
            "is_on_gpu": is_tensor(example) and example.is_cuda,
            "normalized": tuple(sorted(self.wrapped.normalized)),
        }
        return spaces.model_copy(update=facts)

    # Stepping

    @property
    def _resets_at_once(self) -> bool:
        return self._mode in (AutoresetMode.SAME_STEP, AutoresetMode.DISABLED)

    def _reset(self) -> Arrays:
        observations = self._first or self._read(*self._env.reset(seed=self._seed))
        self.wrapped.begin_episode()
        return observations

    def _read(self, batch: Any, info: Mapping[str, Any]) -> Arrays:
        masks = info.get(MASK_KEY) if self.spaces.mask_source == "info" else None
        if self.spaces.mask_source == "method":
            base = self.wrapped.base
            is_sync = isinstance(base, SyncVectorEnv)
            masks = list(base.call("action_masks")) if is_sync else base.action_masks()
        observations = self._convert.batched_observations(batch, masks, self._keeps_tensors)
        if (count := len(next(iter(observations.values())))) != self.copies:
            raise MismatchError(f"There are {count} observations, but num_envs is {self.copies}.")
        return observations

    def _step(self, actions: Any) -> BatchedStep:
        batch, rewards, terminated, truncated, info = self._env.step(actions)
        outcomes = self._outcomes(
            self._by_copy(rewards, np.float32, "rewards"),
            self._by_copy(terminated, np.bool_, "terminated"),
            self._by_copy(truncated, np.bool_, "truncated"),
        )
        if self._mode is None:
            self._infer_mode(outcomes, info)
        elif self._resetting.any():  # a wrapper may have put a reward on the step that resets
            outcomes.rewards[self._resetting] = 0
        observations = self._read(batch, info)
        if not (ended := indices(outcomes.ended)):
            return BatchedStep(observations, outcomes, {}, info.get("lives"))
        last: dict[int, Arrays] = {}
        if self._mode in (AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED):
            last = copy_rows(observations, outcomes.ended)
        elif (finals := final_observation(info)) is not None:
            is_usable = self.wrapped.shows_own_observation(batch)
            last = self._read_finals(finals, outcomes, info) if is_usable else {}
        infos = self._last_infos(info, ended)
        unwrapped = {row: self.wrapped.unwrapped_return(row) for row in ended}
        self.wrapped.begin_episode(ended)
        if self._mode == AutoresetMode.DISABLED:
            observations = self._reset_ended(observations, outcomes.ended)
        outcomes = outcomes._replace(last_observations=last)
        return BatchedStep(observations, outcomes, infos, info.get("lives"), unwrapped)

    def _by_copy(self, values: Any, dtype: type[np.generic], name: str) -> Array:
        """Returns a copy with one value for each copy. The simulator may reuse its own array."""
        array = to_numpy(values).astype(dtype)
        if array.size == self.copies:
            return array.ravel()
        if not array.ndim and dtype is np.bool_:
            return np.full(self.copies, array)
        raise MismatchError(f"`{name}` has shape {array.shape}, but num_envs is {self.copies}.")

    def _infer_mode(self, outcomes: Outcomes, info: Mapping[str, Any]) -> None:
        """Looks for proof of same-step autoreset, in a simulator that does not declare its mode.

        Until there is some, each end is treated in the way that is sound in both modes: its
        observation is not taken for the episode's last, and the next step is not trained on.
        """
        was_played = ((outcomes.rewards != 0) | outcomes.ended)[self._resetting].any()
        if was_played or final_observation(info) is not None:
            self._mode = AutoresetMode.SAME_STEP
        elif self._resetting.any() and not self._has_warned:
            self._has_warned = True
            text = (
                f"{self._config.id} does not say when it resets, so the step after each episode is "
                "left out. Set metadata['autoreset_mode'] to one of gymnasium.vector.AutoresetMode."
            )
            log.warning("%s", text, extra={"once": text})

    def _read_finals(
        self, finals: Any, outcomes: Outcomes, info: Mapping[str, Any]
    ) -> dict[int, Arrays]:
        """Converts `final_obs`, which is a whole batch, or has an object for each copy."""
        final_info = info.get("final_info")
        masks = final_info.get(MASK_KEY) if isinstance(final_info, Mapping) else None
        last: dict[int, Arrays] = {}
        for flags, is_terminal in ((outcomes.terminated, True), (outcomes.truncated, False)):
            if ids := indices(flags):
                own_masks = [None] * len(ids) if masks is None else _rows_of(masks, ids)
                last |= self._convert.last_observations(
                    ids, _rows_of(finals, ids), own_masks, is_terminal
                )
        return last

    def _last_infos(self, info: Mapping[str, Any], ended: list[int]) -> dict[int, Numbers]:
        final = info.get("final_info", info)
        if not isinstance(final, Mapping):  # a dict for each copy
            return {row: numbers_in(final[row]) for row in ended}
        own = {key: value for key, value in final.items() if str(key).lstrip("_") not in FINAL_KEYS}
        on_host = map_leaves(self._small_to_numpy, own)
        return {row: numbers_in(on_host, row) for row in ended}

    def _small_to_numpy(self, value: Any) -> Any:
        """Copies an array of `info` to the host, if it could hold one number for each copy."""
        is_small = hasattr(value, "__dlpack__") and np.prod(value.shape) <= self.copies
        return to_numpy(value) if is_small else value

    def _reset_ended(self, observations: Arrays, ended: Array) -> Arrays:
        observations = {name: copy_of(values) for name, values in observations.items()}
        starts = self._read(*self._env.reset(options={"reset_mask": self._to_simulator(ended)}))
        for name, values in observations.items():
            values[ended] = starts[name][ended]
        return observations


def _rows_of(batch: Any, ids: list[int]) -> list[Any]:
    """Returns some copies' values, with one transfer from the device for each array."""

    def chosen(values: Any) -> Any:
        if isinstance(values, list):
            return [values[row] for row in ids]
        return to_numpy(without_copying(values)[ids])

    rows = map_leaves(chosen, batch)
    return [row_of(rows, index) for index in range(len(ids))]


def open_vector_env(
    wrapped: Wrapped, request: EnvRequest, seed: int, watchdog: Watchdog
) -> VectorEnvs:
    """Takes over a simulator that has been built, and closes it if it cannot be used."""
    with contextlib.ExitStack() as unless_ready:
        unless_ready.callback(wrapped.env.close)
        if not is_batched(wrapped.env):
            raise ConfigError(
                f"{request.config.id} takes `num_envs`, so it must give a Gymnasium VectorEnv, or "
                "an Env with num_envs, single_observation_space and single_action_space. It "
                f"gave {type(wrapped.base).__name__}."
            )
        envs = VectorEnvs(wrapped, request, seed, watchdog)
        unless_ready.pop_all()
    return envs
