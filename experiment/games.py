"""The settings of a game: which agents share a policy, self-play, and what a game cannot do."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from pydantic import BeforeValidator, Field

from ..agents.spec import Patterns, SelfPlayConfig, Sides
from ..core.errors import ConfigError
from ..core.settings import Raw, Settings, validate
from ..core.spaces import Group, Spaces
from ..envs.names import assign_agents, name_for

if TYPE_CHECKING:
    from .config import Experiment

_MOST_POLICIES = 64

Policies = dict[
    Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")],
    Annotated[Patterns, BeforeValidator(lambda one: [one] if isinstance(one, str) else one)],
]


class _GameSettings(Settings):
    policies: Policies = {}
    self_play: SelfPlayConfig = SelfPlayConfig()


def arrange_game(raw: Raw, spaces: Spaces) -> tuple[Raw, Spaces]:
    """Groups the agents and decides on self-play. The settings that it returns spell both out."""
    given = validate(_GameSettings, {k: raw[k] for k in _GameSettings.model_fields if k in raw})
    groups = _group(given.policies, spaces)
    if len(groups) > _MOST_POLICIES:
        raise ConfigError(
            f"The game needs {len(groups)} policies, and a run has {_MOST_POLICIES} at most. "
            "Give more agents equal spaces, or change `policies`."
        )
    config = given.self_play
    if (is_on := config.enabled) is None:
        is_on = spaces.is_competitive or config != SelfPlayConfig()
    spaces = spaces.model_copy(update={"policies": groups, "is_competitive": is_on})
    if is_on:
        Sides(spaces, config)
    settings = {
        "policies": {name: group.agents for name, group in groups.items()},
        "self_play": config.model_copy(update={"enabled": is_on}),
    }
    return raw | settings, spaces


def _group(policies: Policies, spaces: Spaces) -> dict[str, Group]:
    named = assign_agents(policies, spaces.agents, "policies")
    own = {agent: group.spaces for group in spaces.policies.values() for agent in group.agents}
    members = {name: [a for a in spaces.agents if named.get(a) == name] for name in policies}
    for group in spaces.policies.values():
        if left := [agent for agent in group.agents if agent not in named]:
            members[name_for(left, members)] = left
    for name, (first, *others) in members.items():
        for other in others:
            if found := own[first].difference(own[other], f"for {first}", f"for {other}"):
                raise ConfigError(f"policies.{name}: its agents need equal spaces, but {found}.")
    return {name: Group(agents=tuple(each), spaces=own[each[0]]) for name, each in members.items()}


def refusals(run: "Experiment") -> Iterator[tuple[bool, str]]:
    """What a game cannot be trained with: whether this run asks for it, and why not."""
    algorithm = run.algorithm
    self_play = bool(run.self_play.enabled)
    yield (
        not algorithm.plan.is_on_policy,
        f"{algorithm.type} would replay what agents did beside others that have since changed: "
        "in a game, set algorithm.type to ppo, impala or ppg",
    )
    yield (
        getattr(algorithm, "correction", "") == "adaptive",
        "in a game, actors send no values: set algorithm.correction to decoupled or vtrace",
    )
    yield (
        run.learner.fixed_lag is not None,
        "a game's agents fill their trajectories at different times: remove learner.fixed_lag",
    )
    yield (
        bool(run.env.processes or run.actor.overlap),
        "an actor steps its games itself: remove env.processes and actor.overlap, and raise "
        "actor.count",
    )
    yield (
        run.actor.inference == "central" and (self_play or len(run.policies) > 1),
        "the inference role runs one set of weights, and this game needs "
        + ("the pool's too" if self_play else "one for each policy")
        + ": remove actor.inference",
    )
    by_return = [run.target_return, *(stage.at_return for stage in run.curriculum)]
    yield (
        self_play and any(target is not None for target in by_return),
        "in self-play the mean return says nothing of skill: in place of target_return use "
        "eval.target_return, and in place of at_return, at_steps",
    )
    yield (
        run.env.global_state and bool(run.network.state_size or not algorithm.has_own_critic),
        "env.global_state needs a critic apart from the policy, which a memory is shared with: "
        "use ppo, with env.frame_stack in place of network.memory",
    )
