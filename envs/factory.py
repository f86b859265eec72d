"""Builds the environments that `env` settings name, and finds their spaces."""

import contextlib
import logging

import gymnasium
from gymnasium.vector import AutoresetMode

from ..core.errors import ConfigError
from ..core.seeding import seeded
from ..core.spaces import EnvConfig, Spaces
from ..core.stopping import keeping_handlers
from . import sentry
from .atari_env import make_atari
from .batched import BatchedEnvs
from .conversion import first_image
from .copies import EnvRequest
from .describe import describe
from .envpool_env import make_envpool
from .failures import FailureLog, Hung, Report, Watchdog, explaining
from .games import Games
from .gymnasium_copies import GymnasiumCopies
from .gymnasium_env import find_spec
from .names import FAMILIES, GAMES, derive_seed, split_id
from .pettingzoo_env import find_maker
from .procgen import PROCGEN_SPACES, check_procgen, make_procgen
from .rows import Environments
from .workers import Waiting, Workers

log = logging.getLogger(__name__)


def make_envs(
    config: EnvConfig,
    spaces: Spaces | None,
    count: int,
    seed: int,
    *,
    rendering: bool = False,
    waiting: Waiting = "all",
) -> Environments:
    """Returns `count` copies, here or in subprocesses. Given `spaces`, they must have those."""
    request = EnvRequest(config, spaces, range(count), seed, rendering)
    if config.processes:
        return Workers(request, config.processes, waiting, FailureLog(config.id))
    return make_in_process(request, Watchdog(config.timeout_seconds), FailureLog(config.id))


def make_in_process(request: EnvRequest, watchdog: Watchdog, report: Report) -> Environments:
    config = request.config
    family, name = split_id(config.id)
    try:
        with keeping_handlers(sentry.INTERRUPT), watchdog.building():
            import_environment(config)
    except Hung as error:
        raise ConfigError(f"Importing {config.id} hung: {error}.") from None
    if family == GAMES:
        return Games(request, watchdog, report)
    if family not in FAMILIES and find_spec(config.id).entry_point is not None:
        return GymnasiumCopies(request, watchdog, report)
    _refuse_wrappers(config)
    makers = {"procgen": make_procgen, "atari": make_atari, "envpool": make_envpool}
    seed = derive_seed(request.seed, request.copies.start)
    envs = makers.get(family, _make_vector_env)(name, request, seed, watchdog)
    with contextlib.ExitStack() as unless_right:
        unless_right.callback(envs.close)
        request.check_spaces(envs.spaces)
        unless_right.pop_all()
    return envs


def import_environment(config: EnvConfig) -> None:
    """Imports the module that `env.id` names. Do it before seeding, since it may seed or draw."""
    family, _ = split_id(config.id)
    if family == GAMES:
        find_maker(config.id)
    elif family not in FAMILIES:
        find_spec(config.id)


def find_spaces(config: EnvConfig) -> Spaces:
    """Returns an environment's spaces, having checked its id, arguments and wrappers."""
    family, name = split_id(config.id)
    if family == "procgen":  # spares this process the games' assets
        _refuse_wrappers(config)
        check_procgen(name, config)
        return PROCGEN_SPACES
    if family == GAMES:
        config = config.model_copy(update={"processes": 0})
    with seeded(0), contextlib.closing(make_envs(config, None, count=1, seed=0)) as envs:
        for text in envs.wrapper_warnings():
            log.warning("Warning: %s", text)
        return envs.explore() if isinstance(envs, Games) else envs.spaces


def _refuse_wrappers(config: EnvConfig) -> None:
    if config.wrappers:
        raise ConfigError(
            f"env.wrappers is for single Gymnasium environments, and {config.id} steps all its "
            "copies at once. Remove the setting."
        )


def _make_vector_env(_: str, request: EnvRequest, seed: int, watchdog: Watchdog) -> Environments:
    config = request.config
    count = len(request.copies)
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
    if request.rendering:
        first_image(spaces)  # refuses now, rather than at the first frame
    return BatchedEnvs(env, spaces, count, seed, watchdog)
