"""Procgen, from the `procgen` module where it is installed and otherwise from EnvPool."""

import contextlib
import ctypes.util
import dataclasses
import importlib.util
import io
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from gymnasium.spaces import Box, Discrete

from ..core.codec import Array
from ..core.errors import ConfigError, suggest
from ..core.imports import install_command, require
from ..core.settings import NonNegativeInt, Settings, validate
from ..core.spaces import EnvConfig
from .batched import BatchedEnvs, BatchedStep, indices
from .copies import EnvRequest
from .describe import describe
from .envpool_env import make_envpool
from .failures import Watchdog
from .names import PROCGEN_GAMES, split_id
from .rows import Arrays, Environments, Outcomes

LEVEL_COUNT = 2**31 - 1

_EXPLORATION_LEVELS = {
    "caveflyer": 1259048185,
    "climber": 1561126160,
    "coinrun": 1949448038,
    "heist": 876640971,
    "jumper": 1434825276,
    "leaper": 1318677581,
    "maze": 158988835,
    "ninja": 1123500215,
}
_GAMES_WITH_MODE = {
    "easy": PROCGEN_GAMES,
    "hard": PROCGEN_GAMES,
    "extreme": ("chaser", "dodgeball", "leaper", "starpilot"),
    "memory": ("caveflyer", "dodgeball", "heist", "jumper", "maze", "miner"),
    "exploration": tuple(_EXPLORATION_LEVELS),
}

_TIME_LIMITS = {"bigfish": 6000, "bossfight": 4000, "leaper": 500, "maze": 500, "plunder": 4000}
_USUAL_TIME_LIMIT = 1000
_JUMPER_MEMORY_TIME_LIMIT = 2000

PROCGEN_SPACES = describe(Box(0, 255, (64, 64, 3), np.uint8), Discrete(15), action_masks=False)

# With use_sequential_levels, each level won leads to the one 997 further on.
_SEQUENTIAL_REACH = 997 * 100_000


class ProcgenArgs(Settings):
    distribution_mode: Literal["easy", "hard", "extreme", "memory", "exploration"] = "easy"
    """Every game has `easy` and `hard`. `exploration` is one fixed level of `hard`."""
    num_levels: NonNegativeInt = 0
    """The run plays this many levels, or with 0, all of them."""
    start_level: NonNegativeInt = 0
    """The levels are numbered from this one."""
    use_sequential_levels: bool = False
    """Winning a level leads to the next, in the same episode."""
    center_agent: bool = True
    """The view is centred on the agent."""
    paint_vel_info: bool = False
    """The agent's velocity is painted in a corner, in games that support it."""
    use_backgrounds: bool = True
    """If this is false, the background is black."""
    restrict_themes: bool = False
    """Each game uses only one theme of assets."""
    use_monochrome_assets: bool = False
    """Sprites are replaced by plain rectangles."""
    use_generated_assets: bool = False
    """Sprites are replaced by random ones."""


def check_procgen_args(game: str, args: dict[str, Any]) -> ProcgenArgs:
    """Returns the checked arguments. `exploration` becomes its one level of the hard mode."""
    if game not in PROCGEN_GAMES:
        raise ConfigError(f"Unknown environment 'procgen:{game}'. {suggest(game, PROCGEN_GAMES)}")
    checked = validate(ProcgenArgs, args, "env.args")
    mode = checked.distribution_mode
    if game not in _GAMES_WITH_MODE[mode]:
        modes = ", ".join(name for name, games in _GAMES_WITH_MODE.items() if game in games)
        raise ConfigError(
            f"Bad value {mode!r} for 'env.args.distribution_mode': {game} has {modes}."
        )
    if checked.start_level + checked.num_levels > LEVEL_COUNT:
        raise ConfigError(f"env.args.start_level plus num_levels may be at most {LEVEL_COUNT}.")
    if mode != "exploration":
        return checked
    if checked.num_levels or checked.start_level:
        raise ConfigError(
            "Exploration plays one fixed level: remove env.args.num_levels and start_level."
        )
    level = {"num_levels": 1, "start_level": _EXPLORATION_LEVELS[game]}
    return checked.model_copy(update={"distribution_mode": "hard", **level})


def check_procgen(game: str, config: EnvConfig) -> ProcgenArgs:
    args = check_procgen_args(game, config.args)
    if not importlib.util.find_spec("procgen"):
        require("envpool", "Procgen", install_command("procgen"))
    return args


def time_limit(game: str, mode: str) -> int:
    """Returns the number of steps after which a level ends: `timeout` in Procgen's source."""
    if (game, mode) == ("jumper", "memory"):
        return _JUMPER_MEMORY_TIME_LIMIT
    return _TIME_LIMITS.get(game, _USUAL_TIME_LIMIT)


def make_procgen(game: str, request: EnvRequest, seed: int, watchdog: Watchdog) -> Environments:
    count = len(request.copies)
    options = check_procgen(game, request.config).model_dump()
    rules = _TimeOuts(time_limit(game, options["distribution_mode"]), count)
    try:
        if importlib.util.find_spec("procgen"):
            with contextlib.redirect_stderr(io.StringIO()):  # Gym's notice that it is unmaintained
                import procgen
            options["render_mode"] = "rgb_array" if request.rendering else None
            env = procgen.ProcgenGym3Env(count, game, rand_seed=seed, num_threads=0, **options)
            return _ProcgenModule(env, PROCGEN_SPACES, count, seed, watchdog, rules)
        task = f"{game.capitalize()}{options.pop('distribution_mode').capitalize()}-v0"
        config = request.config.model_copy(update={"args": options | {"channel_first": False}})
        request = dataclasses.replace(request, config=config)
        return make_envpool(task, request, seed, watchdog, rules)
    except (OSError, ImportError):
        if missing := [name for name in ("GL", "glib-2.0") if not ctypes.util.find_library(name)]:
            raise ConfigError(
                f"Procgen needs the system library lib{missing[0]}. On Debian and Ubuntu: "
                "sudo apt-get install libgl1 libglib2.0-0"
            ) from None
        raise


def held_out(configs: Sequence[EnvConfig]) -> EnvConfig:
    """Returns the last of `configs`, changed to the longest run of levels that none plays."""
    gaps = []
    first_free = 0
    stages = [_with_limited_levels(config) for config in configs]
    for args in sorted(stages, key=lambda args: args.start_level):
        reach = _SEQUENTIAL_REACH if args.use_sequential_levels else 0
        gaps.append(range(first_free, args.start_level))
        first_free = max(first_free, args.start_level + args.num_levels + reach)
    levels = max([*gaps, range(first_free, LEVEL_COUNT)], key=len)
    count = len(levels) - (_SEQUENTIAL_REACH if stages[-1].use_sequential_levels else 0)
    if count <= 0:
        raise ConfigError("No levels are held out: env.args.num_levels covers them all.")
    changes = {
        "distribution_mode": stages[-1].distribution_mode,
        "start_level": levels.start,
        "num_levels": count,
    }
    return configs[-1].model_copy(update={"args": configs[-1].args | changes})


def _with_limited_levels(config: EnvConfig) -> ProcgenArgs:
    family, game = split_id(config.id)
    if family != "procgen":
        raise ConfigError(f"Only Procgen has held-out levels, and env.id is {config.id!r}.")
    args = check_procgen_args(game, config.args)
    if not args.num_levels:
        raise ConfigError("No levels are held out: env.args.num_levels is 0, which trains on all.")
    return args


class _TimeOuts:
    """Reports a level that ends unwon at its time limit as truncated. Procgen calls it a death.

    A death in that very step cannot be told apart. Procgen never draws an episode's last frame, so
    the one before it stands in.
    """

    def __init__(self, limit: int, copies: int) -> None:
        self._limit = limit
        self._level_steps = np.zeros(copies, np.int64)

    def apply(self, step: BatchedStep) -> Outcomes:
        ended = step.outcomes.ended
        has_won = np.asarray(step.has_won, np.bool_)
        self._level_steps += 1
        truncated = ended & ~has_won & (self._level_steps >= self._limit)
        self._level_steps[ended | has_won] = 0  # with sequential levels, a win ends no episode
        return step.outcomes._replace(
            terminated=ended & ~truncated, truncated=truncated, last_observations={}
        )


class _ProcgenModule(BatchedEnvs):
    """Environments from the `procgen` module."""

    def render(self) -> Array:
        return np.asarray(self._env.get_info()[0]["rgb"])

    def _reset(self) -> Arrays:
        return {"observation": self._env.observe()[1]["rgb"]}

    def _step(self, actions: Any) -> BatchedStep:
        self._env.act(actions)
        rewards, batch, is_first = self._env.observe()
        has_won = np.zeros_like(is_first)
        if is_first.any() or self._env.options["use_sequential_levels"]:  # infos are slow to read
            has_won[:] = [info["prev_level_complete"] for info in self._env.get_info()]
        wins = {i: {"level_complete": float(has_won[i])} for i in indices(is_first)}
        outcomes = self._outcomes(rewards, is_first, np.zeros_like(is_first))
        return BatchedStep({"observation": batch["rgb"]}, outcomes, wins, has_won=has_won)
