"""This module has the settings of a network. It does not import torch."""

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
    """These keyword arguments go to the user's own network."""
    hidden: Count | None = None
    """A dense layer has this many units. Each type of network has its own default."""
    width: Count = 1
    """The width multiplies the number of a CNN's channels."""
    pooled: bool = False
    """A pooled CNN averages its last layer over the image, instead of flattening it."""
    memory: Literal["none", "lstm", "gru"] = "none"
    memory_size: Count = 128
    normalize_observations: bool = False
    """This standardises vector observations with their running mean and standard deviation."""
    initial_deviation: Positive | None = None
    """The actor-critic's continuous actions start with this standard deviation, by default 1.

    Their bounds are -1 and 1.
    """
    critic_only: tuple[str, ...] = ()
    """The critic sees these keys of a Dict observation, and the policy does not."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 where the hardware has it, except for `mlp`."""

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        is_custom = is_import_path(self.type)
        if self.args and not is_custom:
            raise ValueError("args are for your own network: set type to its import path")
        if (is_custom or self.type == "mlp") and (self.width != 1 or self.pooled):
            raise ValueError("width and pooled apply only to a CNN")
        if is_custom and self.hidden:
            raise ValueError("hidden does not apply to your own network: put it in args")
        return self

    def critic_parts(self, spaces: Spaces) -> set[str]:
        """Returns the observations that only the critic sees. A key covers its nested parts."""
        prefixes = tuple(f"observation.{key}." for key in self.critic_only)
        named = {name for name in spaces.observations if f"{name}.".startswith(prefixes)}
        return named | ({GLOBAL_STATE} & spaces.observations.keys())

    def shaping(self) -> Raw:
        """Returns the settings that trained weights depend on."""
        return self.model_dump(mode="json", exclude={"precision", "initial_deviation"})

    @property
    def dense_weights(self) -> int:
        """Returns a rough lower bound on the number of weights that `hidden` asks for."""
        hidden = self.hidden or 0
        return hidden * (hidden if self.type == "mlp" else 64)

    @property
    def state_size(self) -> int:
        """Returns the length of the recurrent state, or 0 if there is none."""
        return self.memory_size * {"none": 0, "gru": 1, "lstm": 2}[self.memory]
