"""Procgen's options. They are checked here, because a bad one makes its library abort."""

from typing import Any, Literal

from ..core.errors import ConfigError
from ..core.settings import Settings, Whole
from ..core.suggest import suggest
from ..core.validation import validate
from .names import PROCGEN_GAMES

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


class ProcgenArgs(Settings):
    distribution_mode: Literal["easy", "hard", "extreme", "memory", "exploration"] = "easy"
    num_levels: Whole = 0
    """0 means all."""
    start_level: Whole = 0
    use_sequential_levels: bool = False
    center_agent: bool = True
    paint_vel_info: bool = False
    use_backgrounds: bool = True
    restrict_themes: bool = False
    use_monochrome_assets: bool = False
    use_generated_assets: bool = False


def check_procgen_args(game: str, args: dict[str, Any]) -> ProcgenArgs:
    """Exploration comes back as what it is, one level of the hard mode, which EnvPool has too."""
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
