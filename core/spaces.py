"""Describes an environment's observations and actions as flat, named arrays.

A lone observation is named `observation`, and the parts of a Dict or Tuple `observation.KEY`, to
any depth. Action heads are named likewise from `action`, and a head's mask from `mask`.
"""

from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import ByteSize, Field

from .imports import ImportPath
from .settings import Arguments, Count, NonNegativeInt, Positive, Settings, Size, SmallCount
from .space_config import SpaceConfig

Interpretation = Literal["image", "grid", "vector"]
GLOBAL_STATE = "global_state"
"""This part of an agent's observation is the whole game's state. Only a critic sees it."""
ACHIEVED_GOAL = "observation.achieved_goal"
DESIRED_GOAL = "observation.desired_goal"
"""Hindsight replay needs these two parts in an observation."""
REMOTE = "remote"
"""With this `env.id`, outside simulators run their own loops, and call the actors."""
NO_ENV = "none"
"""A run that has a dataset and no environment has this `env.id`."""
SECONDS_TO_BUILD = 300.0
"""Building an environment may take this long, however short `env.timeout_seconds` is."""
MIN_IMAGE_SIZE = 36
"""The Nature CNN needs each side of an image to be at least this long."""


class Part(Settings):
    """A part is one array of an observation.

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
    """The span is a grid's first and last code, or the pixel values that map to 0 and 1.

    The default is 0 and 255.
    """
    is_float: bool = False

    def __str__(self) -> str:
        span = " from {:g} to {:g}".format(*self.span) if self.span else ""
        sizes = f" of sizes {self.sizes}" if self.sizes else ""
        return f"{self.kind} {self.shape}{span}{sizes}"

    @property
    def dtype(self) -> str:
        if self.is_float:
            return "float32"
        by_kind = {"vector": "float32", "categories": "int64", "mask": "bool"}
        return by_kind.get(self.kind, "uint8")

    def stacked(self, frames: int) -> Self:
        """Returns the part with frames joined on the last axis, oldest first. Masks never stack."""
        if self.kind == "mask":
            return self
        shape = (*self.shape[:-1], self.shape[-1] * frames)
        return self.model_copy(update={"shape": shape, "sizes": self.sizes * frames})


class Head(Settings):
    """A head is one independent part of an action.

    choice      int64    (), below size
    bits        bool     (size,)
    continuous  float32  (size,), where -1 and 1 are the bounds; the environment gets it clipped.
                         Without two bounds, it is in the environment's own units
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
    """A layout describes a Gymnasium space in enough detail to convert its values."""

    type: Literal["Box", "Discrete", "MultiDiscrete", "MultiBinary", "Text", "Dict", "Tuple"]
    key: str | int = ""
    """The key is this space's place in the Dict or Tuple that holds it."""
    children: tuple["Layout", ...] = ()
    shape: tuple[int, ...] = ()
    dtype: str = ""
    starts: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()
    low: tuple[float | None, ...] = ()
    high: tuple[float | None, ...] = ()
    """The bounds are kept for actions only. None stands where there is no bound."""
    span: tuple[float, float] | None = Field(default=None, exclude=True)
    """The span is an observation's lowest and highest bound. It is not stored or compared."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.model_dump() == other.model_dump()

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


MaskSource = Literal["observation", "info", "method"]
Nature = Literal["cooperative", "competitive", "mixed", "unknown"]
"""Rewards have a constant sum in a competitive game, and oppose without one in a mixed game."""
Normalized = Literal["observations", "rewards"]


class Group(Settings):
    """A group is the agents of a game that share a policy."""

    agents: tuple[str, ...]
    spaces: "Spaces"


class Spaces(Settings):
    """Spaces describe the observation parts and the action heads, each by name."""

    observations: dict[str, Part]
    actions: dict[str, Head]
    # The next three describe the environment's own spaces, and are needed only to convert values.
    observation_layout: Layout | None = None
    action_layout: Layout | None = None
    mask_source: MaskSource | None = None
    policies: dict[str, Group] = {}
    """A game has a group for each policy, by name. The fields above are then empty."""
    nature: Nature | None = None
    """The nature is what the rewards of random play have shown of a game."""
    teams: tuple[tuple[str, ...], ...] = Field(default=(), exclude=True)
    """These agents' rewards agreed, in a competitive game. `self_play.sides` stores them."""
    is_competitive: bool = False
    """This is true if the game is trained by self-play."""
    time_limit: int | None = None
    """A game of random moves was truncated after this many moves, if any was."""
    batched_copies: int | None = None
    """A batched simulator built this many copies. It need not heed the number that is asked for."""
    is_on_gpu: bool = False
    """This is true if a batched simulator gives its observations on a CUDA device."""
    normalized: tuple[Normalized, ...] = ()
    """The environment has Gymnasium's normalisers for these, and the run takes their place."""
    has_goals: bool = Field(default=False, exclude=True)
    """An inspection found `achieved_goal`, `desired_goal` and `compute_reward`."""
    goal_problem: str = Field(default="", exclude=True)
    """This says why `compute_reward` did not give the rewards of random play, if it did not."""

    @property
    def each(self) -> list["Spaces"]:
        """Returns the spaces of each policy."""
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
        """Returns a copy in which `change` has been applied to each policy's spaces."""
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
        """Returns whether any image is large enough to come from a screen or a camera."""
        images = (part for own in self.each for part in own.images.values())
        return any(min(part.shape[:2]) >= MIN_IMAGE_SIZE for part in images)

    @property
    def has_colour_images(self) -> bool:
        """Returns whether any image has three channels, as one frame in RGB does."""
        return any(part.shape[2] == 3 for own in self.each for part in own.images.values())

    @property
    def has_planes(self) -> bool:
        """Returns whether any observation is an image or a grid, which a CNN can take."""
        parts = (part for own in self.each for part in own.observations.values())
        return any(part.kind in ("image", "grid") for part in parts)

    def difference(self, other: "Spaces", here: str, there: str) -> str:
        """Describes the first difference, or returns "". `here` and `there` label the two sides."""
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
    """Describes each array and space in words, by its name and the aspect described."""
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
    for name, layout in layouts:  # the loop appends the children
        if layout:
            details = layout.model_dump(exclude={"type", "key", "children"}, exclude_defaults=True)
            details |= {"keys": [c.key for c in layout.children]} if layout.children else {}
            words = ", ".join(f"{key} {value}" for key, value in details.items())
            found[name, "space"] = f"a {layout.type} with {words}"
            layouts += [(f"{name}.{child.key}", child) for child in layout.children]
    return found | {("action_mask", "source"): f"given by {spaces.mask_source or 'nothing'}"}


class WrapperConfig(Settings):
    """A wrapper is applied to each copy of the environment, or to a batched simulator."""

    type: ImportPath
    """This is the wrapper's class, as in `gymnasium.wrappers:ClipReward`."""
    args: Arguments = {}
    """These keyword arguments follow the environment in the wrapper's constructor."""


class EnvConfig(Settings):
    """These settings say which environment to train on, and how to run it."""

    id: str
    """This is a Gymnasium id, `module:id`, `module:Class`, `FAMILY:NAME` or `pettingzoo:MODULE`.

    With `remote`, outside simulators run their own loops, and call the actors for actions.
    """
    args: Arguments = {}
    """These keyword arguments go to `gymnasium.make`, or to your own class or function."""
    wrappers: tuple[WrapperConfig, ...] = ()
    """These wrappers are applied to the environment, innermost first."""
    manage_wrappers: bool = True
    """The run takes the place of Gymnasium's normalisers, and refuses other wrappers with state.

    If this is false, wrappers run as they are written, and no checkpoint holds their state.
    """
    processes: NonNegativeInt = 0
    """An actor's environments run in this many subprocesses, or with 0, in the actor itself."""
    timeout_seconds: Positive = 120.0
    """A step or reset that takes longer has hung. An outside simulator is then disconnected."""
    action_masks: bool = True
    """If this is true, the policy uses any action masks that the environment has."""
    action_limit: Positive | None = None
    """An unbounded Box action is kept within this distance of 0, or of its only bound.

    SAC and other off-policy agents need bounds, so for them the default is 5.
    """
    frame_stack: SmallCount = 1
    """The policy sees this many of the latest observations."""
    observations: dict[str, Interpretation] = {}
    """This says whether a Box of two or three axes is an `image`, a `grid` or a `vector`.

    A key is a path such as `observation.board`. The default goes by shape, dtype and bounds.
    """
    global_state: bool = False
    """In a game, the critic also sees what `state()` gives."""
    listen: str = "127.0.0.1:50060"
    """With `remote`, actors listen for simulators here. Beyond loopback, they need a token."""
    observation_space: SpaceConfig | None = None
    """With `remote`, simulators send observations of this space."""
    action_space: SpaceConfig | None = None
    """With `remote`, simulators get actions of this space."""
    max_simulators: Annotated[Count, Field(le=65536)] = 1024
    """With `remote`, an actor answers this many simulators at once, and refuses any more."""
    max_steps_per_second: Positive = 10_000.0
    """With `remote`, a simulator that calls faster than this waits for its answers."""
    backlog_bytes: Size = ByteSize(64_000_000)
    """With `remote`, an actor holds this much experience for replay, and drops any more."""

    @property
    def is_remote(self) -> bool:
        return self.id == REMOTE
