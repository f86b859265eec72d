"""Procgen, from the `procgen` module where it is installed and otherwise from EnvPool."""

import contextlib
import importlib.util
import io
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ..core.errors import ConfigError
from ..core.extras import install_command, require
from ..core.settings import Settings, Whole
from ..core.spaces import Spaces
from ..core.suggest import suggest
from ..core.validation import validate
from .envpool_env import make_envpool
from .names import PROCGEN_GAMES
from .vector import Array, Step, VectorEnv

PROCGEN_SPACES = Spaces(observation_shape=(64, 64, 3), action_count=15)


class ProcgenArgs(Settings):
    """Checked here, because a bad option makes the native library abort the process."""

    distribution_mode: Literal["easy", "hard"] = "easy"
    num_levels: Whole = Field(0, lt=2**30)
    """0 means all."""
    start_level: Whole = Field(0, lt=2**30)


def check_procgen(game: str, args: dict[str, Any]) -> ProcgenArgs:
    if game not in PROCGEN_GAMES:
        raise ConfigError(f"Unknown environment 'procgen:{game}'. {suggest(game, PROCGEN_GAMES)}")
    checked = validate(ProcgenArgs, args, "env.args")
    if not importlib.util.find_spec("procgen"):
        require("envpool", "Procgen", install_command("procgen"))
    return checked


def make_procgen(game: str, args: dict[str, Any], count: int, seed: int) -> VectorEnv:
    checked = check_procgen(game, args)
    try:
        if importlib.util.find_spec("procgen"):
            return _ProcgenModule(game, checked, count, seed)
        task = f"{game.capitalize()}{checked.distribution_mode.capitalize()}-v0"
        options = checked.model_dump(exclude={"distribution_mode"}) | {"channel_first": False}
        return make_envpool(task, options, count, seed)
    except (OSError, ImportError) as error:
        if "cannot open shared object file" not in str(error):
            raise
        library = str(error).partition(": cannot open shared")[0].rpartition(" ")[2]
        raise ConfigError(
            f"Procgen needs the system library {library}. On Debian and Ubuntu: "
            "sudo apt-get install libgl1 libglib2.0-0"
        ) from None


class _ProcgenModule:
    """It never shows a final frame or tells a time-out from a death: every end is terminal."""

    spaces = PROCGEN_SPACES

    def __init__(self, game: str, args: ProcgenArgs, count: int, seed: int) -> None:
        with contextlib.redirect_stderr(io.StringIO()):  # Gym's notice that it is unmaintained
            import procgen
        self._env = procgen.ProcgenGym3Env(
            count, game, rand_seed=seed, num_threads=0, **args.model_dump()
        )
        self._never = np.zeros(count, np.bool_)

    def reset(self) -> Array:
        frames: Array = self._env.observe()[1]["rgb"]
        return frames

    def step(self, actions: NDArray[np.int64]) -> Step:
        self._env.act(actions)
        rewards, observations, first = self._env.observe()
        return Step(observations["rgb"], rewards, first, self._never, {})

    def close(self) -> None:
        self._env.close()
