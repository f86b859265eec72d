"""Makes the wrappers around an environment safe to train with.

A wrapper's state would differ between copies and actors, and no checkpoint would hold it. So
Gymnasium's normalisers are switched off here, and the run normalises in their place. Any other
state that outlasts an episode is found by playing the same seed twice, and is refused.
"""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from ..core.codec import Array
from ..core.errors import ConfigError
from ..core.seeding import seed_everything
from ..core.spaces import Normalized
from .arrays import leaves_of, to_numpy

_NORMALIZERS: dict[Normalized, tuple[type, ...]] = {
    "observations": (
        gymnasium.wrappers.NormalizeObservation,
        gymnasium.wrappers.vector.NormalizeObservation,
    ),
    "rewards": (gymnasium.wrappers.NormalizeReward, gymnasium.wrappers.vector.NormalizeReward),
}
_PLAIN_MODULES = ("gymnasium.wrappers.common", "gymnasium.wrappers.vector.common", "pettingzoo.")
"""The wrappers of these modules check, count and limit, and change no observation or reward."""
_KEEP_REWARDS = (
    *(gymnasium.ObservationWrapper, gymnasium.ActionWrapper),
    *(gymnasium.vector.VectorObservationWrapper, gymnasium.vector.VectorActionWrapper),
)
_CLIP_ACTIONS = (gymnasium.wrappers.ClipAction, gymnasium.wrappers.vector.ClipAction)
PROBING_STEPS = 8
_OTHER_SEEDS = (1, 2, 3)
_AS_WRITTEN = "To run the wrappers as they are written, set env.manage_wrappers to false."


class Wrapped:
    """An environment of any kind, with what is known of the wrappers around it."""

    def __init__(self, env: Any, manages: bool) -> None:
        """Takes the outermost wrapper. If it `manages` them, it switches the normalisers off."""
        if isinstance(env, gymnasium.wrappers.vector.DictInfoToList):  # we read the usual form
            env = env.env
        self.env = env
        self._layers = _layers_of(env)
        base = self._layers[0]
        is_sync = isinstance(base, SyncVectorEnv)
        self._copies = [Wrapped(each, manages) for each in base.envs] if is_sync else []
        self.normalized: set[Normalized] = {k for each in self._copies for k in each.normalized}
        """What the normalisers that were switched off had been asked to normalise."""
        if manages:
            self._switch_off_normalizers()
        own = [layer for layer in self._layers[1:] if not _is_plain(layer)]
        self.may_change_rewards: bool = any(
            not isinstance(layer, _KEEP_REWARDS) for layer in own
        ) or any(each.may_change_rewards for each in self._copies)
        self._tap = _Tap(base) if own or self.may_change_rewards else None

    @property
    def base(self) -> Any:
        return self._layers[0]

    def unclipped(self, action_space: gymnasium.Space[Any]) -> gymnasium.Space[Any]:
        """Returns one copy's action space with the bounds that a `ClipAction` has hidden, if any.

        That wrapper declares no bounds, and the policy would lose the scale of its actions.
        """
        for layer in reversed(self._layers):
            name = "single_action_space" if isinstance(layer, VectorEnv) else "action_space"
            if getattr(layer, name) != action_space:
                break
            if isinstance(layer, _CLIP_ACTIONS):
                inner: gymnasium.Space[Any] = getattr(layer.env, name)
                return inner
        else:
            return self._copies[0].unclipped(action_space) if self._copies else action_space
        return action_space

    def unwrapped_return(self, row: int = 0) -> float | None:
        """Returns an episode's return so far, by the environment's own rewards.

        It is None where no wrapper could have changed them. `row` is a vector environment's copy.
        """
        if not (self._tap and self.may_change_rewards):
            return None
        if self._copies and self._copies[row].may_change_rewards:
            return self._copies[row].unwrapped_return()
        return float(self._tap.totals[row])

    def begin_episode(self, rows: list[int] | None = None) -> None:
        """Starts counting the return afresh: for these copies of a vector environment, or all."""
        if self._tap:
            self._tap.totals[slice(None) if rows is None else rows] = 0
            for row in range(len(self._copies)) if rows is None or not self._copies else rows:
                self._copies[row].begin_episode()

    def shows_own_observation(self, observation: Any) -> bool:
        """Returns whether the wrappers passed the last step's observation on unchanged.

        If not, a last observation that the environment put in `info` is not what a policy sees.
        """
        if not self._tap or observation is self._tap.observation:
            return True
        return np.array_equal(_numbers(observation), _numbers(self._tap.observation))

    def refuse_state(self, play: Callable[[int], object]) -> None:
        """Raises if a wrapper has state that cannot be kept. `play` steps from a seed."""
        if isinstance(self.base, AsyncVectorEnv):
            _refuse_state_in_subprocesses(self.base)
        layers = [*(self._copies[0]._layers if self._copies else ()), *self._layers]  # noqa: SLF001
        if all(_is_plain(layer) for layer in layers[1:]):
            return
        restore_generators = _save_generators(layers)
        with _logging(layers) as first:
            play(0)
        for seed in _OTHER_SEEDS:
            play(seed)
        restore_generators()
        with _logging(layers) as again:
            play(0)
        for layer, before, after in zip(layers, first, again, strict=True):
            if not before.equals(after):
                if layer is layers[0] or _is_plain(layer):  # the environment itself does not repeat
                    break
                raise ConfigError(
                    f"What {type(layer).__name__} gives depends on earlier episodes. No checkpoint "
                    "holds that state, so the policy would meet other values in each actor, in "
                    "evaluation and after a resume. Clear the state in reset(), or use Gymnasium's "
                    f"NormalizeObservation or NormalizeReward, which are kept. {_AS_WRITTEN}"
                )
        _refuse_changes_after_normalizers(layers, again)

    def _switch_off_normalizers(self) -> None:
        """Switches off the normalisers, and any clipping of their output: the run does both."""
        for layer in self._layers[1:]:
            for kind in _NORMALIZERS:
                if _normalizes(layer, kind) or (kind in self.normalized and _clips(layer, kind)):
                    self.normalized.add(kind)
                    if method := _method_for(layer, kind):
                        setattr(layer, method, _unchanged)
                    else:
                        layer.step = _StepOf(layer.env)


def _layers_of(env: Any) -> list[Any]:
    """Returns an environment and the wrappers around it, the innermost first."""
    if isinstance(env, gymnasium.Wrapper | VectorWrapper):
        return [*_layers_of(env.env), env]
    if hasattr(env, "possible_agents"):  # PettingZoo's wrappers have no common base class
        for name in ("env", "aec_env"):
            if hasattr(inner := vars(env).get(name), "possible_agents"):
                return [*_layers_of(inner), env]
    return [env]


def _is_plain(layer: Any) -> bool:
    return type(layer).__module__.startswith(_PLAIN_MODULES) or type(layer) is SyncVectorEnv


def _numbers(value: Any) -> Array:
    """Returns a flat copy of all the numbers in an observation or a reward."""
    arrays = (to_numpy(leaf).ravel() for leaf in leaves_of(value))
    numbers = [array.astype(np.float32) for array in arrays if array.dtype.kind in "biuf"]
    return np.nan_to_num(np.concatenate(numbers or [np.empty(0, np.float32)]))


class _Tap:
    """The tap stands in for the innermost environment's `step`, and sums its rewards."""

    def __init__(self, env: Any) -> None:
        self.observation: Any = None
        self._env = env
        self._step = env.step
        self.totals = np.zeros(int(getattr(env, "num_envs", 1)))
        env.step = self

    def __call__(self, action: Any) -> Any:
        result = self._step(action)
        if result is None:  # a turn-based game, in which an agent that has ended steps with None
            rewards = self._env.rewards if action is not None else {}
        else:
            self.observation, rewards = result[:2]
        if isinstance(rewards, dict):
            rewards = sum(rewards.values())
        self.totals += to_numpy(rewards).ravel()
        return result


# Normalisers


def _normalizes(layer: Any, kind: Normalized) -> bool:
    """Returns whether the layer is a normaliser that still learns. A frozen one has no state."""
    return isinstance(layer, _NORMALIZERS[kind]) and getattr(layer, "update_running_mean", True)


def _method_for(layer: Any, kind: Normalized) -> str | None:
    """Returns the name of the method by which a wrapper transforms each value, if it has one."""
    name = kind if isinstance(layer, VectorWrapper) else kind.removesuffix("s")
    return name if callable(getattr(type(layer), name, None)) else None


def _unchanged(values: Any) -> Any:
    return values


class _StepOf:
    """This callable looks `step` up at each call, since a tap or a log may replace it."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def __call__(self, action: Any) -> Any:
        return self._env.step(action)


def _clips(layer: Any, kind: Normalized) -> bool:
    """Returns whether a wrapper keeps small values, and gives all large ones the same bound."""
    if not (method := _method_for(layer, kind)):
        return False
    reward_shape = (layer.num_envs,) if isinstance(layer, VectorWrapper) else ()
    shape = layer.env.observation_space.shape if kind == "observations" else reward_shape
    with contextlib.suppress(Exception):  # it was not written for such values, so it is no clip
        small, large, larger = (
            _numbers(getattr(layer, method)(np.full(shape, value, np.float32)[()]))
            for value in (0.25, 1e4, 2e4)
        )
        return bool((small == 0.25).all() and np.array_equal(large, larger))
    return False


def _refuse_state_in_subprocesses(base: AsyncVectorEnv) -> None:
    """Checks the wrappers inside an `AsyncVectorEnv`, on one more copy in this process."""

    def play(seed: int) -> None:
        seed_everything(seed)
        env.action_space.seed(seed)
        env.reset(seed=seed)
        for _ in range(PROBING_STEPS):
            if any(env.step(env.action_space.sample())[2:4]):
                env.reset()

    with contextlib.closing(base.env_fns[0]()) as env:
        wrapped = Wrapped(env, manages=True)
        if wrapped.normalized:
            raise ConfigError(
                "A normaliser inside an AsyncVectorEnv cannot be kept. Give Headrace the function "
                f"that builds one copy, and set env.processes for subprocesses. {_AS_WRITTEN}"
            )
        wrapped.refuse_state(play)


def _refuse_changes_after_normalizers(layers: list[Any], logs: list["_Log"]) -> None:
    """Raises if a wrapper was written for normalised values, and now changes raw ones."""
    for kind in _NORMALIZERS:
        normalizer = None
        for (inner, its_log), (outer, log) in pairwise(zip(layers, logs, strict=True)):
            normalizer = inner if _normalizes(inner, kind) else normalizer
            if normalizer and not _is_plain(outer) and not log.passes_on(its_log, kind):
                raise ConfigError(
                    f"{type(outer).__name__} changes the {kind} after {type(normalizer).__name__}, "
                    "whose statistics are kept in the learner. Apply the normaliser last. "
                    + _AS_WRITTEN
                )


# Finding state


class _Log:
    """The log holds all the observations and rewards that one layer has given."""

    def __init__(self) -> None:
        self.observations: list[Array] = []
        self.rewards: list[Array] = []

    def equals(self, other: "_Log") -> bool:
        ours, theirs = (_numbers((*log.observations, *log.rewards)) for log in (self, other))
        return np.array_equal(ours, theirs)

    def passes_on(self, inner: "_Log", kind: Normalized) -> bool:
        """Returns whether these values are the inner layer's, which may be stacked or summed."""
        if kind == "observations":
            return bool(np.isin(inner.observations[-1], self.observations[-1]).all())
        return np.allclose(np.sum(inner.rewards, 0), np.sum(self.rewards, 0), 1e-4, 1e-4)

    def watch(self, layer: Any, method: str) -> Callable[..., Any]:
        call = getattr(layer, method)

        def watched(*args: Any, **kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            if method == "observe":
                self.observations.append(_numbers(result))
            elif result is None:  # a turn-based game
                self.rewards.append(_numbers(layer.rewards))
            else:
                self.observations.append(_numbers(result[0]))
                self.rewards += [_numbers(result[1])] if method == "step" else []
            return result

        return watched


@contextlib.contextmanager
def _logging(layers: list[Any]) -> Iterator[list[_Log]]:
    logs = [_Log() for _ in layers]
    with contextlib.ExitStack() as stack:
        for layer, log in zip(layers, logs, strict=True):
            own = vars(layer)
            for method in ("reset", "step", "observe"):
                if callable(getattr(type(layer), method, None)):
                    if method in own:
                        stack.callback(own.__setitem__, method, own[method])
                    else:
                        stack.callback(own.pop, method)
                    own[method] = log.watch(layer, method)
        yield logs


def _save_generators(layers: list[Any]) -> Callable[[], None]:
    """Returns a function that rewinds the layers' own random generators: noise is not state."""
    kinds = (np.random.Generator, np.random.RandomState, random.Random, gymnasium.Space)
    saved = [
        (vars(layer), name, copy.deepcopy(value))
        for layer in layers
        for name, value in vars(layer).items()
        if isinstance(value, kinds) or type(value).__name__ == "Generator"  # the latter is torch's
    ]

    def restore() -> None:
        for attributes, name, value in saved:
            attributes[name] = value

    return restore
