"""An environment's observations and actions, flattened into named arrays.

A lone observation is named `observation`, and the parts of a Dict or Tuple `observation.KEY`, to
any depth. Action heads are named likewise from `action`, and a head's mask from `mask`.
"""

from typing import Literal, Self

from .settings import Settings


class Part(Settings):
    """One array of an observation.

    image       uint8    (height, width, channels)
    vector      float32  (size,)
    categories  int64    (count,), entry i being below sizes[i]
    mask        bool     (the head's size,), true where a choice is allowed or a bit may be 1
    """

    kind: Literal["image", "vector", "categories", "mask"]
    shape: tuple[int, ...]
    sizes: tuple[int, ...] = ()

    @property
    def dtype(self) -> str:
        return {"image": "uint8", "vector": "float32", "categories": "int64", "mask": "bool"}[
            self.kind
        ]

    def stacked(self, frames: int) -> Self:
        """Frames are joined along the last axis, oldest first. A mask is about the present."""
        if self.kind == "mask":
            return self
        shape = (*self.shape[:-1], self.shape[-1] * frames)
        return self.model_copy(update={"shape": shape, "sizes": self.sizes * frames})


class Head(Settings):
    """One independent part of an action.

    choice      int64    (), below size
    bits        bool     (size,)
    continuous  float32  (size,), where -1 and 1 are the bounds; the environment gets it clipped
    """

    kind: Literal["choice", "bits", "continuous"]
    size: int

    @property
    def dtype(self) -> str:
        return {"choice": "int64", "bits": "bool", "continuous": "float32"}[self.kind]

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self.kind == "choice" else (self.size,)


class Layout(Settings):
    """A Gymnasium space, as far as converting to and from its values needs it."""

    type: Literal["Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple"]
    key: str | int = ""
    """Its place in the Dict or Tuple that holds it."""
    children: tuple["Layout", ...] = ()
    shape: tuple[int, ...] = ()
    dtype: str = ""
    starts: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    """The bounds are kept for actions only."""


MaskSource = Literal["observation", "info", "method"]


class Spaces(Settings):
    observations: dict[str, Part]
    actions: dict[str, Head]
    # The environment's own side, which only `envs` reads.
    observation_layout: Layout | None = None
    action_layout: Layout | None = None
    mask_source: MaskSource | None = None

    @property
    def images(self) -> dict[str, Part]:
        return {name: part for name, part in self.observations.items() if part.kind == "image"}


def mask_name(head: str) -> str:
    return "mask" + head.removeprefix("action")
