"""From an environment's settings to the environment."""

import contextlib
import logging

import gymnasium
from gymnasium.vector import AutoresetMode

from ..core.errors import ConfigError
from ..core.seeding import seeded
from ..core.spaces import EnvConfig, Spaces
from .atari_env import make_atari
from .batched import BatchedEnvs
from .describe import describe
from .envpool_env import make_envpool
from .failures import FailureLog, Watchdog, explaining
from .games.probing import find_game_spaces
from .gymnasium_env import find_spec
from .names import FAMILIES, GAMES, derive_seed, split_id
from .parallel import ParallelEnvs
from .pictures import pictured_part
from .procgen import PROCGEN_SPACES, check_procgen, make_procgen
from .serial import SerialEnvs
from .vector import VectorEnv

log = logging.getLogger(__name__)


def make_env(config: EnvConfig, count: int, seed: int, rendering: bool = False) -> VectorEnv:
    family, name = split_id(config.id)
    if family == GAMES:
        raise ConfigError(f"{config.id} is a game of several agents, and this needs one agent.")
    seeds = [derive_seed(seed, index) for index in range(count)]
    if family in FAMILIES or find_spec(config.id).entry_point is None:
        _refuse_single_env_settings(config)
        match family:
            case "procgen":
                return make_procgen(name, config, count, seeds[0], rendering)
            case "atari":
                return make_atari(name, config, count, seeds[0])
            case "envpool":
                return make_envpool(name, config, count, seeds[0], rendering)
            case _:
                return _make_vector_only(config, count, seeds[0], rendering)
    if config.processes:
        return ParallelEnvs(config, seeds, rendering, FailureLog(config.id))
    watchdog = Watchdog(config.timeout_seconds)
    return SerialEnvs(config, seeds, rendering, watchdog, FailureLog(config.id))


def find_spaces(config: EnvConfig) -> Spaces:
    """Also checks the id, the arguments and the wrappers."""
    family, name = split_id(config.id)
    if family == GAMES:
        with seeded(0):
            return find_game_spaces(config)
    if family == "procgen":  # spares this process the games' assets
        _refuse_single_env_settings(config)
        check_procgen(name, config)
        return PROCGEN_SPACES
    with seeded(0), contextlib.closing(make_env(config, count=1, seed=0)) as env:
        if isinstance(env, SerialEnvs | ParallelEnvs):
            for text in env.wrapper_warnings():
                log.warning("Warning: %s", text)
        return env.spaces


def _refuse_single_env_settings(config: EnvConfig) -> None:
    for setting in ("wrappers", "processes"):
        if getattr(config, setting):
            raise ConfigError(
                f"env.{setting} is for single Gymnasium environments, and {config.id} steps all "
                "its copies at once. Remove the setting."
            )


def _make_vector_only(config: EnvConfig, count: int, seed: int, rendering: bool) -> VectorEnv:
    with explaining(f"Making {config.id} from env.id and env.args"):
        env = gymnasium.make_vec(find_spec(config.id), count, **config.args)
    if env.metadata.get("autoreset_mode") != AutoresetMode.SAME_STEP:
        raise ConfigError(
            f"{config.id} resets on the next step and cannot reset single environments. "
            "Register it with an entry_point, or give it same-step autoreset."
        )
    spaces = describe(
        env.single_observation_space,
        env.single_action_space,
        config.action_masks,
        meanings=config.observations,
    )
    if rendering:
        pictured_part(spaces)  # refuses now, rather than at the first picture
    return BatchedEnvs(env, spaces, config, seed)
