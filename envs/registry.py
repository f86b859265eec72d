"""From an environment's id to the environment."""

import contextlib
from typing import Any

from ..core.spaces import Spaces
from .envpool_env import make_envpool
from .gymnasium_env import make_gymnasium
from .procgen_env import PROCGEN_SPACES, check_procgen, make_procgen
from .vector import VectorEnv


def make_env(env_id: str, args: dict[str, Any], count: int, seed: int) -> VectorEnv:
    match env_id.split(":", 1):
        case ["procgen", game]:
            return make_procgen(game, args, count, seed)
        case ["envpool", task]:
            return make_envpool(task, args, count, seed)
        case _:
            return make_gymnasium(env_id, args, count, seed)


def find_spaces(env_id: str, args: dict[str, Any]) -> Spaces:
    """Also checks the id and the arguments."""
    if env_id.startswith("procgen:"):  # spares this process the games' assets
        check_procgen(env_id.removeprefix("procgen:"), args)
        return PROCGEN_SPACES
    with contextlib.closing(make_env(env_id, args, count=1, seed=0)) as env:
        return env.spaces
