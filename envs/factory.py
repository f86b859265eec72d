"""Builds the environments that `env` settings name, and inspects them before a run."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from ..core.errors import ConfigError
from ..core.seeding import seed_everything, seeded
from ..core.spaces import NO_ENV, EnvConfig, Spaces
from ..core.stopping import keeping_handlers
from . import sentry
from .atari_env import make_atari
from .copies import EnvRequest
from .envpool_env import make_envpool
from .failures import FAILURES, FailureLog, Hung, Report, Watchdog
from .games import Games
from .goals import find_goal_problem, has_goals
from .gymnasium_copies import GymnasiumCopies, OtherKind
from .gymnasium_env import Builder, find_source, is_game
from .names import FAMILIES, GAMES, derive_seed, split_id
from .pettingzoo_env import find_maker
from .procgen import PROCGEN_SPACES, check_procgen, make_procgen
from .rows import Environments
from .simulators import declared_spaces
from .vector import VectorEnvs, open_vector_env
from .workers import Waiting, Workers
from .wrappers import PROBING_STEPS, Wrapped

DEFAULT_BATCHED_COPIES = 16

_MAKERS: dict[str, Callable[[str, EnvRequest, int, Watchdog], Environments]] = {
    "procgen": make_procgen,
    "atari": make_atari,
    "envpool": make_envpool,
}


def make_envs(
    config: EnvConfig,
    spaces: Spaces | None,
    count: int,
    seed: int,
    *,
    rendering: bool = False,
    waiting: Waiting = "all",
    keeps_tensors: bool = False,
    simulator: Wrapped | None = None,
) -> Environments:
    """Returns `count` copies, here or in subprocesses. Given `spaces`, they must have those.

    `EnvRequest` describes the other arguments.
    """
    if config.is_remote:
        raise ConfigError(
            "This run learnt from outside simulators, so there is no environment to play in. "
            "Score it in yours with `headrace serve RUN_DIR`. If a Gymnasium environment has the "
            "same spaces, `headrace eval` also takes --set env.id=ID."
        )
    if config.id == NO_ENV:
        raise ConfigError(
            "This run learnt from a dataset with no environment, so there is none to play in. "
            "Give `headrace eval` one with --set env.id=ID, or clone again with `env`."
        )
    request = EnvRequest(config, spaces, range(count), seed, rendering)
    if config.processes:
        return Workers(request, config.processes, waiting, FailureLog(config.id))
    request = dataclasses.replace(request, keeps_tensors=keeps_tensors, simulator=simulator)
    return make_in_process(request, Watchdog(config.timeout_seconds), FailureLog(config.id))


def make_in_process(request: EnvRequest, watchdog: Watchdog, report: Report) -> Environments:
    with contextlib.ExitStack() as unless_right:
        unless_right.callback(watchdog.close)
        envs = _make(request, watchdog, report)
        unless_right.callback(envs.close)
        request.check_spaces(envs.spaces)
        unless_right.pop_all()
    return envs


def _make(request: EnvRequest, watchdog: Watchdog, report: Report) -> Environments:
    config = request.config
    family, name = split_id(config.id)
    seed = derive_seed(request.seed, request.copies.start)
    if family in FAMILIES:
        _refuse_wrappers(config)
        request = dataclasses.replace(request, copies=request.separate_copies)
        return _MAKERS[family](name, request, seed, watchdog)
    with _building(config, watchdog):
        import_environment(config)
        builder = None if family == GAMES else Builder(config)
    if not builder:
        return Games(request, watchdog, report)
    simulator = request.simulator
    if builder.takes_count and not simulator:
        count = len(request.copies) or builder.own_count or DEFAULT_BATCHED_COPIES
        with _building(config, watchdog):
            seed_everything(derive_seed(seed, 1))
            simulator = builder.build(request.rendering, count)
    if not simulator:
        try:
            return GymnasiumCopies(builder, request, watchdog, report)
        except OtherKind as found:
            simulator = found.wrapped
    if is_game(simulator.env):
        simulator.env.close()
        as_game = config.model_copy(update={"id": f"{GAMES}:{config.id}"})
        return Games(dataclasses.replace(request, config=as_game), watchdog, report)
    seed_everything(derive_seed(seed, 2))
    return open_vector_env(simulator, request, seed, watchdog)


@contextlib.contextmanager
def _building(config: EnvConfig, watchdog: Watchdog) -> Iterator[None]:
    try:
        with keeping_handlers(sentry.INTERRUPT), watchdog.building():
            yield
    except Hung as error:
        raise ConfigError(f"Importing or building {config.id} hung: {error}.") from None


def import_environment(config: EnvConfig) -> None:
    """Imports the module that `env.id` names. Do it before seeding, since it may seed or draw."""
    family, _ = split_id(config.id)
    if family == GAMES:
        find_maker(config.id)
    elif family not in FAMILIES:
        find_source(config.id)


def _refuse_wrappers(config: EnvConfig) -> None:
    if config.wrappers:
        raise ConfigError(
            f"{config.id} has an interface of its own, which no Gymnasium wrapper fits. Remove "
            "env.wrappers."
        )


def inspect(config: EnvConfig, copies: int | None, seed: int) -> tuple[Spaces, Wrapped | None]:
    """Checks an environment's id, arguments and wrappers, and returns its spaces.

    A batched simulator is built with `copies`, or else its own default. It is returned too, so that
    an actor can train on it without building it again, and the caller must close it.
    """
    if config.is_remote:
        return declared_spaces(config), None
    family, name = split_id(config.id)
    if family == "procgen":  # spares this process the games' assets
        _refuse_wrappers(config)
        check_procgen(name, config)
        return PROCGEN_SPACES, None
    request = EnvRequest(config, None, range(copies or 0), seed, is_inspection=True)
    watchdog = Watchdog(config.timeout_seconds)
    with seeded(seed), contextlib.ExitStack() as unless_kept:
        envs = make_in_process(request, watchdog, FailureLog(config.id))
        unless_kept.callback(envs.close)
        if config.manage_wrappers and isinstance(envs, GymnasiumCopies | Games | VectorEnvs):
            _check_wrappers(envs)
        if isinstance(envs, Games):
            return envs.explore(), None
        spaces = envs.spaces
        if family not in FAMILIES and isinstance(envs, GymnasiumCopies | VectorEnvs):
            spaces = _with_goals(envs)
        if family in FAMILIES or not isinstance(envs, VectorEnvs):
            return spaces.model_copy(update={"batched_copies": None}), None
        unless_kept.pop_all()
    watchdog.close()
    return spaces, envs.wrapped


def find_spaces(config: EnvConfig, copies: int | None = None, seed: int = 0) -> Spaces:
    """Inspects an environment in this process, and returns its spaces."""
    spaces, simulator = inspect(config, copies, seed)
    if simulator:
        simulator.env.close()
    return spaces


def _with_goals(envs: GymnasiumCopies | VectorEnvs) -> Spaces:
    """Returns the spaces, with what hindsight replay needs to know of the environment."""
    if not has_goals(envs.wrapped.env, envs.spaces):
        return envs.spaces
    problem = ""
    with contextlib.suppress(*FAILURES):  # training reports an environment that fails
        envs.restart(0)
        problem = find_goal_problem(envs)
    return envs.spaces.model_copy(update={"has_goals": True, "goal_problem": problem})


def _check_wrappers(envs: GymnasiumCopies | Games | VectorEnvs) -> None:
    def play(seed: int) -> None:
        seed_everything(seed)
        envs.restart(seed)
        random = np.random.default_rng(seed)
        for _ in range(PROBING_STEPS):
            step = envs.receive()
            if step.failed:
                raise RuntimeError("the copy was rebuilt")
            envs.send_random_actions(step, random)

    try:
        envs.wrapped.refuse_state(play)
    except ConfigError:
        raise
    except FAILURES:  # training reports an environment that fails
        pass
