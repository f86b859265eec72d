"""An environment's observations and actions, flattened into named arrays.

A lone observation is named `observation`, and the parts of a Dict or Tuple `observation.KEY`, to
any depth. Action heads are named likewise from `action`, and a head's mask from `mask`.
"""

from collections.abc import Callable
from typing import Literal, Self

from pydantic import Field

from .imports import ImportPath
from .settings import Arguments, Few, Positive, Settings, Whole

Interpretation = Literal["image", "grid", "vector"]
GLOBAL_STATE = "global_state"
"""The part of an agent's observation that is the whole game's state. Only a critic sees it."""
SECONDS_TO_BUILD = 300.0
"""How long building an environment may take, however short `env.timeout_seconds` is."""
MIN_IMAGE_SIZE = 36
"""The shortest side that the Nature CNN takes."""


class Part(Settings):
    """One array of an observation.

    image       uint8    (height, width, channels), or float32 if `is_float`
    grid        uint8    (height, width, channels) of codes, counted from the start of `span`
    vector      float32  (size,)
    categories  int64    (count,), entry i being below sizes[i]
    mask        bool     (the head's size,), true where a choice is allowed or a bit may be 1
    """

    kind: Literal["image", "grid", "vector", "categories", "mask"]
    shape: tuple[int, ...]
    sizes: tuple[int, ...] = ()
    span: tuple[float, float] | None = None
    """A grid's first and last code, or what stands for 0 and 1 in an image. Unset: 0 and 255."""
    is_float: bool = False

    def __str__(self) -> str:
        span = " from {:g} to {:g}".format(*self.span) if self.span else ""
        return f"{self.kind} {self.shape}{span}" + (f" of sizes {self.sizes}" * bool(self.sizes))

    @property
    def dtype(self) -> str:
        if self.is_float:
            return "float32"
        usual = {"vector": "float32", "categories": "int64", "mask": "bool"}
        return usual.get(self.kind, "uint8")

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

    type: Literal["Box", "Discrete", "MultiDiscrete", "MultiBinary", "Text", "Dict", "Tuple"]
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
    span: tuple[float, float] | None = Field(default=None, exclude=True)
    """The lowest and highest bound of an observation. It is neither stored nor compared."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.model_dump() == other.model_dump()

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


MaskSource = Literal["observation", "info", "method"]


class Group(Settings):
    """The agents of a game that share a policy."""

    agents: tuple[str, ...]
    spaces: "Spaces"


class Spaces(Settings):
    observations: dict[str, Part]
    actions: dict[str, Head]
    # The environment's own side, which only `envs` reads.
    observation_layout: Layout | None = None
    action_layout: Layout | None = None
    mask_source: MaskSource | None = None
    policies: dict[str, Group] = {}
    """Those of a game, by name. The fields above are then empty."""
    is_competitive: bool = False
    time_limit: int | None = None
    """After how many moves a game of random ones was cut off, if one was."""

    @property
    def each(self) -> list["Spaces"]:
        """Those of each policy."""
        return [group.spaces for group in self.policies.values()] or [self]

    @property
    def agents(self) -> list[str]:
        return [agent for group in self.policies.values() for agent in group.agents]

    @property
    def policy_names(self) -> list[str]:
        """Returns the names of a game's policies. Outside a game, the one policy is named ""."""
        return list(self.policies) or [""]

    def rows_in_a_copy(self, policy: str) -> int:
        """Returns how many agents the policy plays in one copy of the environment."""
        return len(self.policies[policy].agents) if self.policies else 1

    def map(self, change: Callable[["Spaces"], "Spaces"]) -> "Spaces":
        """With those of each policy changed."""
        groups = {
            k: Group(agents=g.agents, spaces=change(g.spaces)) for k, g in self.policies.items()
        }
        return self.model_copy(update={"policies": groups}) if groups else change(self)

    @property
    def images(self) -> dict[str, Part]:
        return {name: part for name, part in self.observations.items() if part.kind == "image"}

    @property
    def has_continuous_actions(self) -> bool:
        return any(head.kind == "continuous" for own in self.each for head in own.actions.values())

    @property
    def has_large_images(self) -> bool:
        """Whether any image is large enough to be a screen or a camera's."""
        images = (part for own in self.each for part in own.images.values())
        return any(min(part.shape[:2]) >= MIN_IMAGE_SIZE for part in images)

    @property
    def has_planes(self) -> bool:
        """Whether there is anything for a CNN."""
        parts = (part for own in self.each for part in own.observations.values())
        return any(part.kind in ("image", "grid") for part in parts)

    def difference(self, other: "Spaces", here: str, there: str) -> str:
        """The first part that differs, in words, or empty. `here` and `there` name the sides."""
        ours = _outline(self)
        theirs = _outline(other)
        for key in ours | theirs:
            if ours.get(key) != theirs.get(key):
                mine, its = (side.get(key, "missing") for side in (ours, theirs))
                return f"{key[0]!r} is {mine} {here}, and {its} {there}"
        return ""


def mask_name(head: str) -> str:
    return "mask" + head.removeprefix("action")


def _outline(spaces: Spaces) -> dict[tuple[str, str], str]:
    if spaces.policies:  # by agent, however they are grouped
        return {
            (f"{agent}/{name}", aspect): words
            for group in spaces.policies.values()
            for (name, aspect), words in _outline(group.spaces).items()
            for agent in group.agents
        }
    found = {(name, "part"): str(part) for name, part in spaces.observations.items()}
    found |= {(name, "head"): f"{h.kind} of size {h.size}" for name, h in spaces.actions.items()}
    layouts = [("observation", spaces.observation_layout), ("action", spaces.action_layout)]
    for name, layout in layouts:  # which grows
        if layout:
            details = layout.model_dump(exclude={"type", "key", "children"}, exclude_defaults=True)
            details |= {"keys": [c.key for c in layout.children]} if layout.children else {}
            words = ", ".join(f"{key} {value}" for key, value in details.items())
            found[name, "space"] = f"a {layout.type} with {words}"
            layouts += [(f"{name}.{child.key}", child) for child in layout.children]
    return found | {("action_mask", "source"): f"given by {spaces.mask_source or 'nothing'}"}


class WrapperConfig(Settings):
    type: ImportPath
    args: Arguments = {}


class EnvConfig(Settings):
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
