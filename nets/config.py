"""This module has the settings of a network. It does not import torch."""

import itertools
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ..core.imports import built_in_or_import_path, is_import_path
from ..core.settings import Arguments, Count, Positive, Raw, Settings, number_or
from ..core.spaces import GLOBAL_STATE, Spaces

Device = Literal["auto", "cpu", "cuda", "mps"]
CNNS = ("nature", "impala", "impoola", "patches", "attention", "strips", "grid")
Activation = Literal["tanh", "relu", "leaky_relu", "elu", "gelu", "silu"]

_LayerSizes = Annotated[tuple[Count, ...], Field(min_length=1, max_length=64)]
_MIN_CNN_FEATURES = 64


class NetworkConfig(Settings):
    """These settings describe the networks of a policy and its critics."""

    type: Annotated[str, built_in_or_import_path("mlp", *CNNS)] = "mlp"
    """The encoder is `mlp`, a CNN, or your own.

    The CNNs are `grid`, `attention`, `strips`, `patches`, `nature`, `impala` and `impoola`. Your
    own is named by its import path, as in `my_module:MyEncoder`.
    """
    args: Arguments = {}
    """These keyword arguments go to the user's own network."""
    hidden: Annotated[int | tuple[int, ...], number_or(Count, _LayerSizes)] | None = None
    """The dense layers have these sizes, as in `[400, 300]`.

    A single number is the size of each of the usual layers: two in an MLP, and one after a CNN. The
    default is 64 in an MLP, 512 after `nature`, 256 after `impala` and `impoola`, and 128 after the
    other CNNs. SAC has 128, or 256 with images.
    """
    activation: Activation | None = None
    """This function follows each dense layer. Convolutions always use ReLU.

    The default is `tanh` in an MLP, and `relu` in SAC's and after a CNN.
    """
    layer_norm: bool = False
    """Layer normalisation comes before each activation of an MLP."""
    width: Count = 1
    """The width multiplies the number of a CNN's channels."""
    pooled: bool = False
    """A pooled CNN averages its last layer over the image, instead of flattening it."""
    memory: Literal["none", "lstm", "gru"] = "none"
    """A recurrent core of this kind follows the encoder."""
    memory_size: Count = 128
    """The recurrent core has this many units."""
    normalize_observations: bool = False
    """This standardises vector observations with their running mean and standard deviation.

    The results are clipped to ±10.
    """
    initial_deviation: Positive | None = None
    """The actor-critic's continuous actions start with this standard deviation, by default 1.

    Their bounds are -1 and 1.
    """
    critic_only: tuple[str, ...] = ()
    """The critic sees these keys of a Dict observation, and the policy does not.

    The default is `[critic]` if the observation has Isaac Lab's keys, `policy` and `critic`.
    """
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Encoders run in this precision. `auto` is bf16 if the hardware has it, except for `mlp`."""

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        is_custom = is_import_path(self.type)
        if self.args and not is_custom:
            raise ValueError("args are for your own network: set type to its import path")
        if (is_custom or self.type == "mlp") and (self.width != 1 or self.pooled):
            raise ValueError("width and pooled apply only to a CNN")
        for key in ("hidden", "activation", "layer_norm"):
            if is_custom and getattr(self, key):
                raise ValueError(f"{key} does not apply to your own network: put it in args")
        return self

    def layer_sizes(self, usual_size: int, usual_count: int) -> tuple[int, ...]:
        """Returns the sizes of the dense layers, for a network that has these by default."""
        if isinstance(self.hidden, tuple):
            return self.hidden
        return (self.hidden or usual_size,) * usual_count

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
        is_mlp = self.type == "mlp"
        sizes = (1 if is_mlp else _MIN_CNN_FEATURES, *self.layer_sizes(0, 2 if is_mlp else 1))
        return sum(inputs * outputs for inputs, outputs in itertools.pairwise(sizes))

    @property
    def state_size(self) -> int:
        """Returns the length of the recurrent state, or 0 if there is none."""
        return self.memory_size * {"none": 0, "gru": 1, "lstm": 2}[self.memory]
