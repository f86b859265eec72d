"""What an environment's id says, without importing any environment."""

PROCGEN_GAMES = (
    *("bigfish", "bossfight", "caveflyer", "chaser", "climber", "coinrun", "dodgeball"),
    *("fruitbot", "heist", "jumper", "leaper", "maze", "miner", "ninja", "plunder", "starpilot"),
)


def user_module(env_id: str) -> str | None:
    """The module that making this environment imports on the id's say-so."""
    module = env_id.rpartition(":")[0]
    return None if module in ("", "procgen", "envpool") else module
