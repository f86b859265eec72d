"""Finds and builds one Gymnasium environment, with the user's arguments and wrappers."""

import contextlib
import copy
import difflib
import functools
import importlib
import inspect
import logging
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import data_equivalence

from ..core.errors import ConfigError, suggest
from ..core.imports import import_class, import_module, require_extra
from ..core.seeding import seeded
from ..core.spaces import EnvConfig
from .atari_env import import_ale
from .failures import OldGymError, explaining
from .names import FAMILIES, GAMES, PROCGEN_GAMES, split_id

log = logging.getLogger(__name__)

Env = gymnasium.Env[Any, Any]
Made = TypeVar("Made")

_PROBING_STEPS = 3
_ADDED_BY_MAKE = "gymnasium.wrappers.common"


def find_spec(env_id: str) -> EnvSpec:
    module, name = split_id(env_id)
    if module:
        try:
            with explaining(f"Importing {module!r} for env.id"):
                import_module(module, "env.id")
        except ConfigError as error:
            near = difflib.get_close_matches(module.lower(), (*FAMILIES, GAMES), n=1)
            raise ConfigError(f"{error} Did you mean {near[0]!r}?" if near else error) from None
    if name not in gymnasium.registry and re.match(r"ALE/|\w+NoFrameskip-v", name):
        import_ale()
    if name not in gymnasium.registry:
        raise _unknown(env_id, module, name)
    spec = gymnasium.registry[name]
    if str(spec.entry_point).startswith("gymnasium.envs.mujoco"):
        _prepare_mujoco()
    return spec


def _unknown(env_id: str, module: str, name: str) -> ConfigError:
    old_registry = getattr(sys.modules.get("gym.envs.registration"), "registry", {})
    if name in getattr(old_registry, "env_specs", old_registry):
        return OldGymError.of(env_id, "it is registered with gym, and not with gymnasium")
    known = [*gymnasium.registry, *(f"procgen:{game}" for game in PROCGEN_GAMES)]
    names = [each.lower().removeprefix("procgen:") for each in known]
    is_near = difflib.get_close_matches(name.lower(), names, cutoff=0.7)
    advice = f"If a module registers it, name that too, as in my_module:{name}."
    if module:
        advice = f"Importing {module} must call gymnasium.register for it."
    return ConfigError(
        f"Unknown environment {env_id!r}. {suggest(name, known) if is_near else advice}"
    )


def _prepare_mujoco() -> None:
    require_extra("mujoco", "mujoco", "imageio")
    # Otherwise it prints each warning for every copy, and leaves MUJOCO_LOG.TXT behind.
    with explaining("Importing MuJoCo"):
        importlib.import_module("mujoco").set_mju_user_warning(_warn_once)


@functools.lru_cache
def _warn_once(text: str) -> None:
    log.warning("MuJoCo: %s", text, extra={"once": text})


def build(config: EnvConfig, rendering: bool) -> Env:
    spec = find_spec(config.id)
    # Our own checks of the observations cover every step, and name the part that is wrong.
    args = {"disable_env_checker": True, **config.args}
    with explaining(f"Making {config.id} from env.id and env.args"):
        env = call_with(functools.partial(gymnasium.make, spec), args)
        # Only an instance knows its modes, and one without them may not take the argument.
        if rendering and "rgb_array" in env.metadata.get("render_modes", ()):
            env.close()
            args["render_mode"] = "rgb_array"
            env = call_with(functools.partial(gymnasium.make, spec), args)
    with contextlib.ExitStack() as unless_wrapped:
        unless_wrapped.callback(env.close)
        try:
            inspect.signature(env.unwrapped.reset).bind(seed=0, options=None)
        except TypeError:
            raise OldGymError.of(config.id, "reset must take `seed` and `options`") from None
        for index, wrapper in enumerate(config.wrappers):
            setting = f"env.wrappers.{index}"
            with explaining(f"Making {wrapper.type} from {setting}"):
                env = call_with(
                    functools.partial(import_class(wrapper.type, gymnasium.Wrapper, setting), env),
                    wrapper.args,
                )
        unless_wrapped.pop_all()
    return env


def call_with(make: Callable[..., Made], args: dict[str, Any]) -> Made:
    """Calls `make`, and again with tuples for lists if it refuses them, since YAML has none."""
    try:
        return make(**args)
    except (AssertionError, TypeError, ValueError):
        if (with_tuples := _with_tuples(args)) == args:
            raise
    return make(**with_tuples)


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(inner) for key, inner in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def wrapper_warnings(env: Env) -> Iterator[str]:
    """Yields a warning for each wrapper with state, which no checkpoint holds.

    It plays a few steps, so the environment should be thrown away afterwards.
    """
    if isinstance(env, gymnasium.Wrapper):
        yield from wrapper_warnings(env.env)  # first, so that each is probed before it has learnt
        if isinstance(env, gymnasium.wrappers.NormalizeReward):
            yield (
                "NormalizeReward starts afresh in each copy of the environment, and the returns "
                "that are reported are scaled by it. Use algorithm.normalize_rewards in its place."
            )
        elif _has_state(env):
            yield (
                f"What {type(env).__name__} shows depends on earlier episodes, which no checkpoint "
                "holds. In eval, in each actor and after a resume, the policy will see other "
                "values. To standardise them, use network.normalize_observations in its place."
            )


def _has_state(wrapper: gymnasium.Wrapper[Any, Any, Any, Any]) -> bool:
    if isinstance(wrapper, gymnasium.wrappers.NormalizeObservation):
        return True
    is_plain = type(wrapper).__module__ == _ADDED_BY_MAKE
    return not (is_plain or _repeats(wrapper)) and _repeats(wrapper.env)


def _repeats(env: Env) -> bool:
    """Returns whether the same seed gives the same first observation after a few steps."""

    def start() -> Any:
        with seeded(0):
            return copy.deepcopy(env.reset(seed=0)[0])

    first = start()
    env.action_space.seed(0)
    for _ in range(_PROBING_STEPS):
        if any(env.step(env.action_space.sample())[2:4]):
            break
    return data_equivalence(first, start(), exact=True)
