"""The run spec: all that an actor needs to join a run. It travels with the weights."""

import base64
import functools
import statistics
import zlib
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from ..core.errors import ConfigError, HeadraceError
from ..core.imports import module_of
from ..core.protocol import FINISHED, RUN_SPEC
from ..core.settings import Count, Few, Fraction, Raw, Settings
from ..core.spaces import EnvConfig, Spaces
from ..envs.names import assign_agents, user_modules
from ..nets.config import Device, NetworkConfig
from .config import TABLE, DataPlan, table_of_policy
from .registry import nearest_built_in

Patterns = Annotated[tuple[str, ...], Field(min_length=1)]
"""Names of agents, in which * and ? stand for any characters, as in a shell."""

ASIDE = ":"
"""Begins the name of a tensor that is stored beside the policies, and is no part of one."""
OFFERED = f"{ASIDE}opponent"
"""Among the published weights: the member of the pool that new games are played against."""


_MOST_SPEC_BYTES = 16 << 20


class SelfPlayConfig(Settings):
    enabled: bool | None = None
    """Unset: if the returns of a few random games sum to zero, or any key below is set."""
    pool_size: Annotated[Few, Field(ge=2)] = 16
    every_updates: Count = 16
    """How often the current weights join the pool."""
    current_share: Annotated[Fraction, Field(lt=1)] = 0.5
    """Of games, those in which the current weights play every side."""
    random_opening: Annotated[Fraction, Field(lt=1)] = 0.5
    """The chance that a game's first turn is random, and after each random one, the next."""
    sides: tuple[Patterns, ...] = ()
    """Agents that win or lose together. Unset: each policy's, or with one policy, each alone."""


class Sides:
    def __init__(self, spaces: Spaces, config: SelfPlayConfig | None) -> None:
        groups = [group.agents for group in spaces.policies.values()]
        usual = groups if len(groups) > 1 else [(agent,) for agent in spaces.agents]
        sides = (config and config.sides) or usual
        patterns = {f"side {number}": side for number, side in enumerate(sides)}
        found = assign_agents(patterns, spaces.agents, "self_play.sides")
        if left := [agent for agent in spaces.agents if agent not in found]:
            raise ConfigError(f"self_play.sides: {left[0]!r} is on no side. Add it to one.")
        if len(sides) < 2:
            raise ConfigError("This game has only one side, so there is nobody to play against.")
        self.count = len(sides)
        numbers = {name: number for number, name in enumerate(patterns)}
        self.of_agent = {agent: numbers[found[agent]] for agent in spaces.agents}

    def returns(self, by_agent: Mapping[str, float], side: int) -> tuple[float, float]:
        """The mean return of a side's agents, and of all the others."""
        own = [total for agent, total in by_agent.items() if self.of_agent[agent] == side]
        others = [total for agent, total in by_agent.items() if self.of_agent[agent] != side]
        return statistics.fmean(own or [0]), statistics.fmean(others or [0])

    def score(self, by_agent: Mapping[str, float], side: int) -> float:
        """1 for a win, 0.5 for a draw and 0 for a loss."""
        own, others = self.returns(by_agent, side)
        return 0.5 if own == others else float(own > others)


class ActorConfig(Settings):
    count: Few = 1
    """How many actors `headrace train` starts."""
    envs: Count = 16
    """Environments in each actor."""
    unroll: Count = 32
    """Steps in a trajectory."""
    inference: Literal["local", "central"] = "local"
    """Whether the policy runs in each actor, or in `headrace inference` for all of them."""
    device: Device = "cpu"
    threads: Few | None = None
    """These two are the policy's, wherever it runs."""
    overlap: bool = False
    """Step half of the environments, in subprocesses, while the policy runs for the others."""

    def processes(self, env: EnvConfig) -> int:
        """Returns how many subprocesses an actor has. With `overlap`, each half has its own."""
        return 2 * max(1, env.processes) if self.overlap else env.processes

    @property
    def steps_of_all(self) -> int:
        """In one unroll from each actor."""
        return self.count * self.envs * self.unroll


class DatasetSpec(Settings):
    episodes: int
    steps: int
    held_out: int


class Lockstep(Settings):
    """How actors fill each batch under `learner.fixed_lag`."""

    lag: int
    unrolls: int
    """From each actor."""
    ranks: int


class RunSpec(Settings):
    """All that an actor needs to join a run. Every checkpoint holds one too."""

    first_version: int = 1
    """Of this learner's weights. It tells a run from the last, and from itself before a resume."""
    origin: int = 1
    """The `first_version` with which the run began, before any resume."""
    first_update: int = 0
    """Where it was resumed. It gives the actors new seeds."""
    stage: int = 0
    env: EnvConfig
    """With the arguments of this stage."""
    spaces: Spaces
    network: NetworkConfig
    actor: ActorConfig
    gamma: float
    seed: int
    sends_values: bool = False
    """Whether trajectories hold the actor's values, which spares the learner a pass over them."""
    dataset: DatasetSpec | None = None
    """Where feeders take the actors' place."""
    agent: Raw
    """The settings under `algorithm`."""
    lockstep: Lockstep | None = None
    self_play: SelfPlayConfig | None = None

    @property
    def policies(self) -> dict[str, "RunSpec"]:
        """The spec of each policy, as if its agents were alone. Outside a game it has no name."""
        groups = self.spaces.policies.items()
        return {k: self.model_copy(update={"spaces": g.spaces}) for k, g in groups} or {"": self}

    def prefix_of(self, policy: str) -> str:
        """What the names of its tensors begin with, in weights and checkpoints."""
        return f"{policy}/" if len(self.spaces.policies) > 1 else ""

    def table_of(self, policy: str) -> str:
        return table_of_policy(policy) if len(self.spaces.policies) > 1 else TABLE

    @property
    def agent_type(self) -> str:
        """The name or import path of the agent whose policy acts."""
        return str(self.agent["type"])

    @property
    def plan(self) -> DataPlan:
        return nearest_built_in(self.agent).plan

    def rows_of(self, policy: str) -> int:
        """Returns how many rows one actor has for the policy: one for each agent of each copy."""
        return self.actor.envs * self.spaces.rows_in_a_copy(policy)

    def weights_of(self, policy: str, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Returns one policy's part of the published or stored tensors, without its prefix."""
        prefix = self.prefix_of(policy)
        own = (name for name in tensors if name.startswith(prefix) and not name.startswith(ASIDE))
        return {name.removeprefix(prefix): tensors[name] for name in own}

    @property
    def tag(self) -> int:
        """Marks the trajectories that this learner trains on. A buffer outlasts a resume."""
        return self.origin if self.plan.is_replayed else self.first_version

    def to_metadata(self, finished: bool) -> dict[str, str]:
        """Returns the metadata of published weights. The names of a crowd need the compression."""
        packed = base64.b64encode(zlib.compress(self.model_dump_json().encode(), 1)).decode()
        return {RUN_SPEC: packed, **({FINISHED: "yes"} if finished else {})}

    @staticmethod
    def from_metadata(metadata: dict[str, str]) -> "RunSpec | None":
        """Returns None for the weights of another release, such as a stored snapshot may hold."""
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
    text = zlib.decompressobj().decompress(base64.b64decode(packed), _MOST_SPEC_BYTES)
    return RunSpec.model_validate_json(text)


def policy_modules(spec: RunSpec) -> set[str]:
    """Returns the user's modules that a process must import to run the policy."""
    return {module_of(spec.network.type), module_of(spec.agent_type)} - {""}


def actor_modules(spec: RunSpec) -> set[str]:
    is_local = spec.actor.inference == "local"
    return user_modules(spec.env) | (policy_modules(spec) if is_local else set())


def check_allowed(needed: set[str], allowed: Collection[str]) -> None:
    """Raises unless the process may import these modules.

    Whoever can publish weights must not thereby be able to run code on every actor.
    """
    if missing := sorted(needed.difference(allowed)):
        raise ConfigError(
            f"The run needs this process to import {', '.join(map(repr, missing))}. If you trust "
            "that code, start it with --allow-import for each module."
        )


def is_finished(metadata: dict[str, str]) -> bool:
    return FINISHED in metadata


def actor_threads(spec: RunSpec, cores: int) -> int:
    """Threads for each process that runs the policy. Acting is about a quarter of a run's work."""
    if spec.actor.threads or spec.network.type == "mlp":
        return spec.actor.threads or 1
    return max(1, cores // (4 * (spec.actor.count if spec.actor.inference == "local" else 1)))


def learner_threads(
    spec: RunSpec, cores: int, ranks_here: int, epochs: int | None = None, bf16: bool = False
) -> int:
    """The most threads for each rank.

    Actors that wait for the learner leave their cores free, so a small machine gives it all. But
    in bf16 one pass of the Nature CNN costs no more than acting, and the actor stays busy.
    """
    if spec.network.type == "mlp":
        return 1
    if spec.network.type == "nature" and epochs == 1 and bf16 and spec.plan.is_on_policy:
        return max(1, cores // 2 // ranks_here)
    return max(1, (cores if cores <= 4 else cores - cores // 4) // ranks_here)
