"""The settings of a network. This module does not import torch."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from ..core.imports import built_in_or_import_path, is_import_path
from ..core.settings import Arguments, Count, Positive, Raw, Settings
from ..core.spaces import GLOBAL_STATE, Spaces

Device = Literal["auto", "cpu", "cuda", "mps"]
CNNS = ("nature", "impala", "impoola", "patches", "grid")


class NetworkConfig(Settings):
    type: Annotated[str, built_in_or_import_path("mlp", *CNNS)] = "mlp"
    args: Arguments = {}
    """Keyword arguments of the user's own network."""
    hidden: Count | None = None
    """Units in a dense layer. Unset: each type has its own number."""
    width: Count = 1
    """Multiplies a CNN's channels."""
    pooled: bool = False
    """Average a CNN's last layer over the image, in place of flattening it."""
    memory: Literal["none", "lstm", "gru"] = "none"
    memory_size: Count = 128
    normalize_observations: bool = False
    """Standardise vectors by their running moments."""
    initial_deviation: Positive | None = None
    """Of the actor-critic's continuous actions, whose bounds are -1 and 1. Unset: 1."""
    critic_only: tuple[str, ...] = ()
    """Keys of a Dict observation that the critic sees, and the policy does not."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 where the hardware has it, except for `mlp`."""

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        own = is_import_path(self.type)
        if self.args and not own:
            raise ValueError("args are for your own network: set type to its import path")
        if (own or self.type == "mlp") and (self.width != 1 or self.pooled):
            raise ValueError("width and pooled apply only to a CNN")
        if own and self.hidden:
            raise ValueError("hidden does not apply to your own network: put it in args")
        return self

    def critic_parts(self, spaces: Spaces) -> set[str]:
        """A key stands for all that lies under it."""
        starts = tuple(f"observation.{key}." for key in self.critic_only)
        named = {name for name in spaces.observations if f"{name}.".startswith(starts)}
        return named | ({GLOBAL_STATE} & spaces.observations.keys())

    def shaping(self) -> Raw:
        """The settings that trained weights depend on."""
        return self.model_dump(mode="json", exclude={"precision", "initial_deviation"})

    @property
    def state_size(self) -> int:
        """The length of the recurrent state, or 0 if there is none."""
        return self.memory_size * {"none": 0, "gru": 1, "lstm": 2}[self.memory]
