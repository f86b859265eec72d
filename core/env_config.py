"""How to make an environment. It is here because the run spec and `envs` both need it."""

from ..core.settings import Few
from .imports import ImportPath
from .settings import Arguments, Extended, Positive, Settings, Whole
from .spaces import Interpretation


class WrapperConfig(Settings):
    type: ImportPath
    args: Arguments = {}


class EnvConfig(Extended):
    later_fields = ("observations", "global_state")

    id: str
    """A Gymnasium id, `module:id`, `FAMILY:NAME` or `pettingzoo:MODULE`."""
    args: Arguments = {}
    wrappers: tuple[WrapperConfig, ...] = ()
    """Gymnasium wrappers for each environment, innermost first."""
    processes: Whole = 0
    """Subprocesses over which an actor spreads its environments. 0 steps them in the actor."""
    timeout_seconds: Positive = 120.0
    """A step or reset that takes longer has hung."""
    action_masks: bool = True
    """Use the environment's action masks if it has any."""
    frame_stack: Few = 1
    observations: dict[str, Interpretation] = {}
    """What a Box of two or three axes is, by its name. One that is not here goes by its dtype."""
    global_state: bool = False
    """In a game, the critic also sees what `state()` gives."""
