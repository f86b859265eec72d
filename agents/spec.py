"""The run spec holds all that an actor needs to join a run. It travels with the weights."""

import base64
import functools
import statistics
import zlib
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from ..core.columns import ColumnsConfig
from ..core.errors import ConfigError, HeadraceError
from ..core.imports import module_of
from ..core.objects import GIVEN, has_objects
from ..core.protocol import FINISHED, RUN_SPEC
from ..core.settings import Count, Fraction, NonNegativeInt, Raw, Settings, SmallCount
from ..core.spaces import EnvConfig, Spaces
from ..envs.names import assign_agents, user_modules
from ..nets.config import Device, NetworkConfig
from .config import TABLE, DataPlan, table_of_policy
from .registry import nearest_built_in

Patterns = Annotated[tuple[str, ...], Field(min_length=1)]
"""Patterns are names of agents, in which * and ? are wildcards, as in a shell."""

NON_POLICY_PREFIX = ":"
"""This prefix marks a tensor that is stored beside the policies, but belongs to none of them."""
OFFERED_OPPONENT = f"{NON_POLICY_PREFIX}opponent"
"""The published weights hold the pool's opponent for new games under this name."""


_MAX_SPEC_BYTES = 16 << 20


class SelfPlayConfig(Settings):
    enabled: bool | None = None
    """By default, self-play is on if returns sum to zero in random games, or a key below is set."""
    pool_size: Annotated[SmallCount, Field(ge=2)] = 16
    """The pool of opponents holds this many past versions."""
    every_updates: Count = 16
    """The current weights join the pool once in this many updates."""
    current_share: Annotated[Fraction, Field(lt=1)] = 0.5
    """The current weights play every side in this fraction of the games."""
    random_opening: Annotated[Fraction, Field(lt=1)] = 0.5
    """A game's first turn is random with this probability, as is each turn after a random one."""
    sides: tuple[Patterns, ...] = ()
    """A side's agents win or lose together.

    By default each policy's agents are a side. With only one policy, each agent is its own side.
    """


class HindsightConfig(Settings):
    enabled: bool | None = None
    """By default, hindsight replay is on for an off-policy agent in an environment with goals."""
    share: Fraction = 0.8
    """This share of the sampled steps gets a goal that was achieved, in place of the real one."""
    horizon: Count = 128
    """Such a goal lies at most this many steps after the trajectory, which actors hold so long."""


class Sides:
    """This class numbers the sides of a game, and scores an episode for one of them."""

    def __init__(self, spaces: Spaces, config: SelfPlayConfig | None) -> None:
        groups = [group.agents for group in spaces.policies.values()]
        default = groups if len(groups) > 1 else [(agent,) for agent in spaces.agents]
        sides = (config and config.sides) or default
        patterns = {f"side {number}": side for number, side in enumerate(sides)}
        side_of = assign_agents(patterns, spaces.agents, "self_play.sides")
        if unassigned := [agent for agent in spaces.agents if agent not in side_of]:
            raise ConfigError(f"self_play.sides: {unassigned[0]!r} is on no side. Add it to one.")
        if len(sides) < 2:
            raise ConfigError("This game has only one side, so there is nobody to play against.")
        self.count = len(sides)
        numbers = {name: number for number, name in enumerate(patterns)}
        self.of_agent = {agent: numbers[side_of[agent]] for agent in spaces.agents}

    def returns(self, by_agent: Mapping[str, float], side: int) -> tuple[float, float]:
        """Returns the mean return of a side's agents, and that of all the other agents."""
        own = [total for agent, total in by_agent.items() if self.of_agent[agent] == side]
        others = [total for agent, total in by_agent.items() if self.of_agent[agent] != side]
        return statistics.fmean(own or [0]), statistics.fmean(others or [0])

    def score(self, by_agent: Mapping[str, float], side: int) -> float:
        """Returns 1 if the side won, 0.5 for a draw and 0 if it lost."""
        own, others = self.returns(by_agent, side)
        return 0.5 if own == others else float(own > others)


class ActorConfig(Settings):
    count: SmallCount = 1
    """`headrace train` starts this many actors."""
    envs: Count = 16
    """Each actor has this many environments."""
    unroll: Count = 32
    """A trajectory has this many steps."""
    burn_in: NonNegativeInt = 0
    """The learner runs a recurrent core over this many earlier steps, to refresh its stored state.

    With a replay buffer and `network.memory`, the default is half of `unroll`.
    """
    inference: Literal["local", "central"] = "local"
    """The policy runs either in each actor, or in `headrace inference` for all of them."""
    device: Device = "cpu"
    """The policy acts on this device, wherever it runs. `auto` is CUDA if there is a GPU."""
    threads: SmallCount | None = None
    """The policy acts with this many CPU threads.

    The default is 1 for an MLP. Otherwise the actors share a quarter of the cores.
    """
    overlap: bool = False
    """This steps half of the environments in subprocesses while the policy acts for the others."""

    def processes(self, env: EnvConfig) -> int:
        """Returns how many subprocesses an actor has. With `overlap`, each half has its own."""
        return 2 * max(1, env.processes) if self.overlap else env.processes

    @property
    def steps_of_all(self) -> int:
        """Returns the number of steps that all actors together collect in one unroll."""
        return self.count * self.envs * self.unroll


class DatasetSpec(Settings):
    episodes: int
    steps: int
    held_out: int
    columns: ColumnsConfig = ColumnsConfig()
    """Feeders read a table with these settings."""


class Lockstep(Settings):
    """Lockstep describes how actors fill each batch under `learner.fixed_lag`."""

    lag: int
    unrolls: int
    """Each actor adds this many unrolls to a batch."""
    ranks: int


class RunSpec(Settings):
    """A run spec holds all that is needed to build a policy and act. Each checkpoint has one.

    A policy mostly reads `spaces`, `network`, `env.frame_stack` and `gamma`.
    """

    first_version: int = 1
    """This learner's weights begin at this version, which differs for each run and each resume."""
    origin: int = 1
    """The origin is the `first_version` with which the run began, before any resume."""
    first_update: int = 0
    """The run was resumed at this update, which gives the actors new seeds."""
    stage: int = 0
    env: EnvConfig
    """The environment's arguments are those of the current curriculum stage."""
    spaces: Spaces
    network: NetworkConfig
    actor: ActorConfig
    gamma: float
    seed: int
    sends_values: bool = False
    """If this is true, trajectories hold the actor's values, which saves the learner a pass."""
    block: int = 1
    """Actors send this many trajectories as one item of replay, joined end to end in each field."""
    dataset: DatasetSpec | None = None
    """The dataset is set if feeders take the place of actors."""
    agent: Raw
    """These are the settings under `algorithm`."""
    lockstep: Lockstep | None = None
    self_play: SelfPlayConfig | None = None
    hindsight: HindsightConfig | None = None
    has_demonstrations: bool = False
    keeps_overrides: bool = False
    """If this is true, a trajectory with an overridden action also joins the demonstrations."""

    @property
    def policies(self) -> dict[str, "RunSpec"]:
        """Returns a spec for each policy, with its own spaces. Outside a game, its name is ""."""
        groups = self.spaces.policies.items()
        return {k: self.model_copy(update={"spaces": g.spaces}) for k, g in groups} or {"": self}

    def prefix_of(self, policy: str) -> str:
        """Returns the prefix of a policy's tensor names in weights and checkpoints."""
        return f"{policy}/" if len(self.spaces.policies) > 1 else ""

    def table_of(self, policy: str) -> str:
        return table_of_policy(policy) if len(self.spaces.policies) > 1 else TABLE

    @property
    def agent_type(self) -> str:
        """Returns the name or import path of the agent."""
        return str(self.agent["type"])

    @property
    def plan(self) -> DataPlan:
        return nearest_built_in(self.agent).plan

    @property
    def copies(self) -> int:
        """Returns how many environments one actor has, or how many simulators it has room for."""
        return self.env.max_simulators if self.env.is_remote else self.actor.envs

    def is_resumed_by(self, later: "RunSpec") -> bool:
        """Returns whether `later` is the spec of another learner with the very same settings."""
        versions = {key: getattr(self, key) for key in ("first_version", "origin", "first_update")}
        return later is self or later.model_copy(update=versions) == self

    def rows_of(self, policy: str) -> int:
        """Returns how many rows one actor has for the policy: one for each agent of each copy."""
        return self.copies * self.spaces.rows_in_a_copy(policy)

    def weights_of(self, policy: str, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Returns one policy's part of the published or stored tensors, without its prefix."""
        prefix = self.prefix_of(policy)
        own = (
            name
            for name in tensors
            if name.startswith(prefix) and not name.startswith(NON_POLICY_PREFIX)
        )
        return {name.removeprefix(prefix): tensors[name] for name in own}

    @property
    def tag(self) -> int:
        """Returns the tag of this learner's trajectories. With a buffer, it survives a resume."""
        return self.origin if self.plan.is_replayed else self.first_version

    def to_metadata(self, finished: bool) -> dict[str, str]:
        """Returns the metadata of published weights, compressed to fit many agents' names."""
        packed = base64.b64encode(zlib.compress(self.model_dump_json().encode(), 1)).decode()
        return {RUN_SPEC: packed, **({FINISHED: "yes"} if finished else {})}

    @staticmethod
    def from_metadata(metadata: dict[str, str]) -> "RunSpec | None":
        """Returns the spec, or None for weights of another release, as a snapshot may hold."""
        if RUN_SPEC not in metadata:
            raise HeadraceError(
                "The weights on the replay server have no run spec. Publish them with "
                "`headrace learner`."
            )
        try:
            return _unpack(metadata[RUN_SPEC])
        except (ValueError, zlib.error):
            return None


@functools.lru_cache(1)  # most versions of the weights come with the spec of the one before
def _unpack(packed: str) -> RunSpec:
    text = zlib.decompressobj().decompress(base64.b64decode(packed), _MAX_SPEC_BYTES)
    return RunSpec.model_validate_json(text)


def policy_modules(spec: RunSpec) -> set[str]:
    """Returns the user's modules that a process must import to run the policy."""
    return {module_of(spec.network.type), module_of(spec.agent_type)} - {""}


def actor_modules(spec: RunSpec) -> set[str]:
    """Returns the user's modules that an actor must import."""
    is_local = spec.actor.inference == "local"
    return user_modules(spec.env) | (policy_modules(spec) if is_local else set())


def check_allowed(needed: set[str], allowed: Collection[str]) -> None:
    """Raises unless the process may import these modules.

    Whoever can publish weights must not thereby be able to run code on every actor.
    """
    if GIVEN in needed and not has_objects():
        raise ConfigError(
            "The run uses a class or function that was given from Python, and only the processes "
            "that it started itself have that. To add others, put a class in a module, train with "
            "its import path, as in my_module:MyEnv, and start them with --allow-import my_module."
        )
    if missing := sorted(needed.difference(allowed, {GIVEN})):
        raise ConfigError(
            f"The run needs this process to import {', '.join(map(repr, missing))}. If you trust "
            "that code, start it with --allow-import for each module."
        )


def is_finished(metadata: dict[str, str]) -> bool:
    return FINISHED in metadata


def actor_threads(spec: RunSpec, cores: int) -> int:
    """Returns the threads for each process that acts. Acting is about a quarter of the work."""
    if spec.actor.threads or spec.network.type == "mlp":
        return spec.actor.threads or 1
    processes = spec.actor.count if spec.actor.inference == "local" else 1
    return max(1, cores // (4 * processes))


def learner_threads(
    spec: RunSpec, cores: int, ranks_here: int, epochs: int | None = None, bf16: bool = False
) -> int:
    """Returns the largest number of threads that each rank may use.

    Actors that wait for the learner leave their cores free, so on a small machine the learner gets
    all of them. But in bf16 one epoch of the Nature CNN costs no more than acting, and the actor
    stays busy.
    """
    if spec.network.type == "nature" and epochs == 1 and bf16 and spec.plan.is_on_policy:
        return max(1, cores // 2 // ranks_here)
    return max(1, (cores if cores <= 4 else cores - cores // 4) // ranks_here)
