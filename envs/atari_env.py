"""Atari games with the standard preprocessing, from ale-py's own vector environment."""

import importlib
from collections.abc import Mapping
from typing import Any

from pydantic import Field

from ..core.errors import ConfigError, suggest
from ..core.imports import install_command, require
from ..core.settings import Count, Fraction, NonNegativeInt, Settings, validate
from .batched import AtariRules
from .conversion import Numbers
from .copies import EnvRequest
from .failures import Watchdog
from .rows import Environments
from .vector import VectorEnvs
from .wrappers import Wrapped


class AtariArgs(Settings):
    """The options, by ale-py's names. Headrace itself stacks frames and scales rewards."""

    frameskip: Count = Field(4, lt=2**31)
    """An action is repeated for this many frames, of which the last two are max-pooled."""
    img_height: Count = Field(84, ge=16, le=1024)
    """A frame is scaled to this many rows."""
    img_width: Count = Field(84, ge=16, le=1024)
    """A frame is scaled to this many columns."""
    noop_max: NonNegativeInt = Field(30, lt=2**31)
    """An episode begins with a random number of no-op actions, up to this many."""
    repeat_action_probability: Fraction = 0.0
    """The previous action sticks with this probability. `ALE/Pong-v5` and the like have 0.25."""
    full_action_space: bool = False
    """This offers all 18 actions, and not only those that the game uses."""
    use_fire_reset: bool = True
    """This presses FIRE after a reset, in games that wait for it."""
    episodic_life: bool = False
    """A lost life ends the episode for learning. Reported returns are still of whole games."""
    reward_clipping: bool = False
    """Rewards are clipped for learning. Reported returns are still raw scores."""
    max_num_frames_per_episode: Count = Field(108_000, lt=2**31)
    """A game is truncated after this many frames."""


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
