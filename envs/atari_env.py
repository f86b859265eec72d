"""Atari games with the standard preprocessing, from ale-py's own vector environment."""

import importlib
from collections.abc import Mapping
from typing import Any

from pydantic import Field

from ..core.errors import ConfigError, suggest
from ..core.imports import install_command, require
from ..core.settings import Count, Fraction, NonNegativeInt, Settings, validate
from .batched import AtariRules, BatchedEnvs
from .copies import EnvRequest
from .describe import describe
from .failures import Watchdog
from .conversion import Numbers
from .rows import Environments
from .vector import VectorEnvs
from .wrappers import Wrapped


class AtariArgs(Settings):
    """The options, by ale-py's names. Headrace itself stacks frames and scales rewards."""

    frameskip: Count = Field(4, lt=2**31)
    img_height: Count = Field(84, ge=16, le=1024)
    img_width: Count = Field(84, ge=16, le=1024)
    noop_max: NonNegativeInt = Field(30, lt=2**31)
    repeat_action_probability: Fraction = 0.0
    full_action_space: bool = False
    use_fire_reset: bool = True
    episodic_life: bool = False
    reward_clipping: bool = False
    max_num_frames_per_episode: Count = Field(108_000, lt=2**31)


def import_ale() -> Any:
    """Returns the module `ale_py`, whose import registers the `ALE/` ids with Gymnasium."""
    require("ale_py", "Atari", install_command("atari"))
    ale = importlib.import_module("ale_py")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)  # or each emulator prints a banner
    return ale


def make_atari(game: str, request: EnvRequest, seed: int, watchdog: Watchdog) -> Environments:
    config = request.config
    count = len(request.copies)
    ale = import_ale()
    if game not in (games := ale.roms.get_all_rom_ids()):
        raise ConfigError(f"Unknown environment {config.id!r}. {suggest(game, games)}")
    args = validate(AtariArgs, config.args, "env.args").model_dump()
    if not ale.ALEInterface.isSupportedROM(str(ale.roms.get_rom_path(game))):
        raise ConfigError(f"ALE cannot play {config.id}, a game for two players. Change env.id.")
    rules = AtariRules(args["episodic_life"], args["reward_clipping"])
    args |= {"episodic_life": False, "reward_clipping": False}
    env = ale.AtariVectorEnv(
        game, count, num_threads=1, stack_num=1, autoreset_mode="SameStep", **args
    )
    return _AtariEnvs(Wrapped(env, manages=False), request, seed, watchdog, rules)


class _AtariEnvs(VectorEnvs):
    def _last_infos(self, info: Mapping[str, Any], ended: list[int]) -> dict[int, Numbers]:
        """Reports nothing, since ALE's `info` is already that of the next game."""
        return {row: {} for row in ended}
