"""Finds and builds a Gymnasium environment, from an id, a class or a function, and wraps it."""

import contextlib
import difflib
import functools
import importlib
import inspect
import logging
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv, VectorWrapper

from ..core.errors import ConfigError, suggest
from ..core.imports import import_factory, import_module, require_extra
from ..core.objects import given_object, is_given, register_given_ids
from ..core.spaces import EnvConfig
from .atari_env import import_ale
from .failures import OldGymError, explaining
from .names import FAMILIES, GAMES, PROCGEN_GAMES, split_id
from .vector import is_batched
from .wrappers import Wrapped

log = logging.getLogger(__name__)

Made = TypeVar("Made")
Source = EnvSpec | Callable[..., Any]

_PETTINGZOO_FAMILIES = ("atari", "butterfly", "classic", "mpe", "sisl")
_COUNT = "num_envs"
_WRAPPERS = (gymnasium.Wrapper, VectorWrapper)


def find_source(env_id: str) -> Source:
    """Returns the registered spec, the class or the function that `env.id` stands for."""
    register_given_ids()
    if is_given(env_id):
        with explaining(f"Loading {env_id}"):
            given: Source = given_object(env_id, "env.id")
        return given
    module, name = split_id(env_id)
    found = None
    if module:
        try:
            with explaining(f"Importing {module!r} for env.id"):
                found = getattr(import_module(module, "env.id"), name, None)
        except ConfigError as error:
            near = difflib.get_close_matches(module.lower(), (*FAMILIES, GAMES), n=1)
            raise ConfigError(f"{error} Did you mean {near[0]!r}?" if near else error) from None
    if re.match(r"ALE/|\w+NoFrameskip-v", name):
        import_ale()
    if name not in gymnasium.registry:
        # A function is refused, or a run folder and whoever publishes weights could call any.
        if isinstance(found, type) and issubclass(found, gymnasium.Env | VectorEnv):
            return found
        raise _unknown(env_id, module, name, found)
    spec = gymnasium.registry[name]
    if str(spec.entry_point).startswith("gymnasium.envs.mujoco"):
        _prepare_mujoco()
    return spec


def _unknown(env_id: str, module: str, name: str, found: Any) -> ConfigError:
    if any(base.__module__.startswith("pettingzoo.") for base in getattr(found, "__mro__", ())):
        return ConfigError(f"{name} is a game of several agents. Set env.id to {GAMES}:{env_id}.")
    if name.partition("/")[0] in _PETTINGZOO_FAMILIES:
        return ConfigError(f"{name} is a PettingZoo id. Set env.id to {GAMES}:{env_id}.")
    if found is not None:
        return ConfigError(
            f"{env_id} is not a gymnasium.Env or VectorEnv class. Name such a class, or an id that "
            f"{module} gives to gymnasium.register. From Python, train(env=...) takes a function."
        )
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


class Builder:
    """The builder makes what the settings name: one copy, or a batched simulator."""

    def __init__(self, config: EnvConfig) -> None:
        self._config = config
        self._source = find_source(config.id)
        with explaining(f"Importing the entry point of {config.id}"):
            self._make_batch = self._find_batch_maker()

    @property
    def takes_count(self) -> bool:
        """Returns whether the environment is known to be batched, because it takes `num_envs`."""
        return self._make_batch is not None

    @property
    def own_count(self) -> int | None:
        """Returns the default of the parameter `num_envs`, if that is a real batch."""
        parameter = _parameters(self._make_batch).get(_COUNT) if self._make_batch else None
        default = parameter.default if parameter else None
        return default if isinstance(default, int) and default > 1 else None

    def build(self, rendering: bool, count: int = 1) -> Wrapped:
        config = self._config
        with explaining(f"Making {config.id} from env.id and env.args"):
            if self._make_batch:
                args = {_COUNT: count, **config.args}
                env = make_one(self._make_batch, args, rendering)
            elif isinstance(self._source, EnvSpec):
                env = self._make_registered(self._source, rendering)
            else:
                env = make_one(self._source, config.args, rendering)
        if is_game(env):
            return Wrapped(env, manages=False)
        _check_interface(env, config.id)
        env = apply_wrappers(_with_autoreset(env), config, _WRAPPERS)
        return Wrapped(env, config.manage_wrappers)

    def _find_batch_maker(self) -> Callable[..., Any] | None:
        spec = self._source
        if not isinstance(spec, EnvSpec):
            return spec if _COUNT in _parameters(spec) else None
        entry_point = _load(spec.entry_point)
        count = _parameters(entry_point).get(_COUNT)
        # Where both exist, the vector entry point may be another task: ALE's preprocesses frames.
        is_single = entry_point and not (count or _is_maniskill(entry_point))
        if spec.vector_entry_point and (not is_single or self._has_vector_wrappers()):
            # `gymnasium.make_vec` refuses specs with additional wrappers, such as ManiSkill's.
            limit = {"max_episode_steps": spec.max_episode_steps} if spec.max_episode_steps else {}
            return functools.partial(_load(spec.vector_entry_point), **limit | spec.kwargs)
        if count:
            default = spec.kwargs.get(_COUNT, count.default)
            return functools.partial(_make_with_count, spec, num_envs=default)
        return None

    def _has_vector_wrappers(self) -> bool:
        paths = [wrapper.type for wrapper in self._config.wrappers[:1]]
        kinds = (import_factory(path, _WRAPPERS, "env.wrappers.0") for path in paths)
        return any(isinstance(kind, type) and issubclass(kind, VectorWrapper) for kind in kinds)

    def _make_registered(self, spec: EnvSpec, rendering: bool) -> Any:
        # Our own checks of the observations cover every step, and name the part that is wrong.
        args = {"disable_env_checker": True, **self._config.args}
        env = call_with(functools.partial(gymnasium.make, spec), args)
        # Only an instance knows its modes, and one without them may not take the argument.
        if rendering and "rgb_array" in env.metadata.get("render_modes", ()):
            env.close()
            args["render_mode"] = "rgb_array"
            env = call_with(functools.partial(gymnasium.make, spec), args)
        return env


def _load(entry_point: Any) -> Any:
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _parameters(make: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(make).parameters
    except (TypeError, ValueError):  # a class in native code
        return {}


def _make_with_count(spec: EnvSpec, *, num_envs: int, **args: Any) -> Any:
    return gymnasium.make(spec, num_envs=num_envs, **{"disable_env_checker": True} | args)


def make_one(make: Callable[..., Any], args: dict[str, Any], rendering: bool) -> Any:
    """Calls a class or a function for a new environment of any kind."""
    takes_mode = rendering and "render_mode" in _parameters(make)
    args = args | {"render_mode": "rgb_array"} if takes_mode else args
    env = call_with(make, args)
    if rendering and "rgb_array" in getattr(env, "metadata", {}).get("render_modes", ()):
        for each in getattr(env.unwrapped, "envs", ()):  # those of a SyncVectorEnv
            each.unwrapped.render_mode = "rgb_array"
        env.unwrapped.render_mode = "rgb_array"
    return env


def is_game(env: Any) -> bool:
    return hasattr(env, "possible_agents") and not isinstance(env, gymnasium.Env)


def _check_interface(env: Any, env_id: str) -> None:
    if any(base.__module__.startswith("gym.") for base in type(env).__mro__):
        raise OldGymError.of(env_id, "it derives from gym.Env, and not from gymnasium.Env")
    if not isinstance(env, gymnasium.Env | VectorEnv):
        raise ConfigError(
            f"{env_id} must give a gymnasium.Env, a gymnasium.vector.VectorEnv or a PettingZoo "
            f"game, and gave {type(env).__name__}."
        )
    if not is_batched(env):
        try:
            inspect.signature(env.unwrapped.reset).bind(seed=0, options=None)
        except TypeError:
            env.close()
            raise OldGymError.of(env_id, "reset must take `seed` and `options`") from None


def _is_maniskill(maker: Any) -> bool:
    makers = getattr(maker, "__mro__", [getattr(maker, "func", maker)])
    return any(getattr(each, "__module__", "").startswith("mani_skill.") for each in makers)


def _with_autoreset(env: Any) -> Any:
    """Gives ManiSkill's bare environments, which never reset by themselves, their own wrapper."""
    if not isinstance(env, VectorEnv) and _is_maniskill(type(env.unwrapped)):
        wrappers = importlib.import_module("mani_skill.vector.wrappers.gymnasium")
        return wrappers.ManiSkillVectorEnv(env)
    return env


def apply_wrappers(env: Any, config: EnvConfig, kinds: tuple[type[Any], ...]) -> Any:
    """Applies `env.wrappers`, and closes the environment if one cannot be made."""
    with contextlib.ExitStack() as unless_wrapped:
        unless_wrapped.callback(getattr(env, "close", tuple))
        for index, wrapper in enumerate(config.wrappers):
            setting = f"env.wrappers.{index}"
            with explaining(f"Making {wrapper.type} from {setting}"):
                kind = import_factory(wrapper.type, kinds, setting)
                env = call_with(functools.partial(kind, env), wrapper.args)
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
