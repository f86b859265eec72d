"""The names, types and shapes of an exported policy's inputs and outputs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ...agents.spec import RunSpec
from ...core.errors import ConfigError
from ...core.spaces import Part
from ...envs.layout import Leaf, leaves
from ...envs.masks import MASK_KEY

STATE = "state"
NEXT_STATE = "next_state"


class Port(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    """After the batch axis."""


@dataclass(frozen=True)
class Ports:
    observations: dict[str, Leaf]
    """By input. What only the critic sees is not among them."""
    actions: dict[str, Leaf]
    masks: dict[str, Part]
    """In the order of the flat mask."""
    stacked: dict[str, Part]
    """The parts whose earlier frames are in the state, each with the shape of those frames."""
    state_size: int
    """A flag and the earlier frames, if there is a stack; then the recurrent state."""

    @classmethod
    def of(cls, spec: RunSpec) -> "Ports":
        spaces = spec.spaces
        if not spaces.observation_layout or not spaces.action_layout:
            raise ConfigError("This run does not know its environment's own spaces.")
        hidden = spec.network.critic_parts(spaces)
        observed = leaves(spaces.observation_layout, "observation")
        seen = [leaf for leaf in observed if leaf.name not in hidden]
        earlier = spec.env.frame_stack - 1
        stacked = {e.name: spaces.observations[e.name].stacked(earlier) for e in seen if earlier}
        frames = sum(math.prod(part.shape) for part in stacked.values())
        state_size = bool(stacked) + frames + spec.network.state_size
        actions = {leaf.name: leaf for leaf in leaves(spaces.action_layout, "action")}
        masks = {name: part for name, part in spaces.observations.items() if part.kind == "mask"}
        taken = {*actions, *[MASK_KEY] * bool(masks), *[STATE, NEXT_STATE] * bool(state_size)}
        by_input = {_input_name(leaf, taken): leaf for leaf in seen}
        return cls(by_input, actions, masks, stacked, state_size)

    @property
    def inputs(self) -> dict[str, Port]:
        ports = {
            name: Port(leaf.layout.dtype, leaf.layout.shape)
            for name, leaf in self.observations.items()
        }
        if self.masks:
            ports[MASK_KEY] = Port("bool", (sum(part.shape[0] for part in self.masks.values()),))
        if self.state_size:
            ports[STATE] = Port("float32", (self.state_size,))
        return ports

    @property
    def outputs(self) -> list[str]:
        return [*self.actions, *[NEXT_STATE] * bool(self.state_size)]


def _input_name(leaf: Leaf, taken: set[str]) -> str:
    """A Dict's own key, unless the file needs that name."""
    key = leaf.name.removeprefix("observation.")
    is_keyed = leaf.path and isinstance(leaf.path[0], str)
    return key if is_keyed and key not in taken else leaf.name
