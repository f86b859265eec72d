"""What an environment's settings say, without importing any environment."""

from ..core.env_config import EnvConfig
from ..core.imports import module_of

FAMILIES = ("procgen", "atari", "envpool")
"""The prefixes of ids that name a back end rather than a module."""
GAMES = "pettingzoo"
"""The prefix of a game of several agents. A module or an import path follows it."""

PROCGEN_GAMES = (
    *("bigfish", "bossfight", "caveflyer", "chaser", "climber", "coinrun", "dodgeball"),
    *("fruitbot", "heist", "jumper", "leaper", "maze", "miner", "ninja", "plunder", "starpilot"),
)


def split_id(env_id: str) -> tuple[str, str]:
    """The family or module, which may be empty, and the name."""
    prefix, _, name = env_id.partition(":") if is_game(env_id) else env_id.rpartition(":")
    return prefix, name


def is_game(env_id: str) -> bool:
    return env_id.startswith(f"{GAMES}:")


def user_modules(config: EnvConfig) -> set[str]:
    """The modules that making this environment imports on the settings' say-so."""
    prefix, name = split_id(config.id)
    from_id = {name.partition(":")[0]} if prefix == GAMES else {prefix} - {"", *FAMILIES}
    return from_id | {module_of(wrapper.type) for wrapper in config.wrappers}
