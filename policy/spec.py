"""The run spec: all that an actor needs to join a run. It travels with the weights."""

from typing import Any, Literal, Self

from pydantic import ValidationError

from ..core.errors import HeadraceError
from ..core.settings import Count, Settings
from ..core.spaces import Spaces

TABLE = "default"
_SPEC_KEY, _FINISHED_KEY = "headrace.run", "headrace.finished"

Precision = Literal["auto", "fp32", "bf16"]


class EnvConfig(Settings):
    id: str
    """A Gymnasium id, `module:id`, `procgen:GAME` or `envpool:ID`."""
    args: dict[str, Any] = {}


class NetworkConfig(Settings):
    type: Literal["mlp", "nature", "impala"] = "mlp"
    precision: Precision = "auto"
    """`auto` is bf16 for a CNN where the hardware has it, and fp32 otherwise."""


class ActorConfig(Settings):
    count: Count = 1
    """How many actors `headrace train` starts."""
    envs: Count = 16
    """Environments in each actor."""
    unroll: Count = 32
    """Steps in a trajectory."""
    threads: Count | None = None


class RunSpec(Settings):
    format: Literal[1] = 1
    first_version: int = 1
    """Of this run's weights. It tells one run from another."""
    env: EnvConfig
    spaces: Spaces
    network: NetworkConfig
    actor: ActorConfig
    gamma: float
    seed: int

    def to_metadata(self, finished: bool) -> dict[str, str]:
        return {_SPEC_KEY: self.model_dump_json(), **({_FINISHED_KEY: "yes"} if finished else {})}

    @classmethod
    def from_metadata(cls, metadata: dict[str, str]) -> Self:
        try:
            return cls.model_validate_json(metadata.get(_SPEC_KEY, ""))
        except ValidationError:
            raise HeadraceError(
                "The weights on the replay server have no run spec that this actor can read. "
                "Publish them with `headrace learner`, of the same release as the actor."
            ) from None


def is_finished(metadata: dict[str, str]) -> bool:
    return _FINISHED_KEY in metadata
