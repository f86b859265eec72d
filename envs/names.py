"""What an environment's settings say, without importing any environment."""

from ..core.env_config import EnvConfig
from ..core.imports import module_of

FAMILIES = ("procgen", "atari", "envpool")
"""The prefixes of ids that name a back end rather than a module."""

PROCGEN_GAMES = (
    *("bigfish", "bossfight", "caveflyer", "chaser", "climber", "coinrun", "dodgeball"),
    *("fruitbot", "heist", "jumper", "leaper", "maze", "miner", "ninja", "plunder", "starpilot"),
)


def split_id(env_id: str) -> tuple[str, str]:
    """The family or module, which may be empty, and the name."""
    prefix, _, name = env_id.rpartition(":")
    return prefix, name


def user_modules(config: EnvConfig) -> set[str]:
    """The modules that making this environment imports on the settings' say-so."""
    from_id = {split_id(config.id)[0]} - {"", *FAMILIES}
    return from_id | {module_of(wrapper.type) for wrapper in config.wrappers}
