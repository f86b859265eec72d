"""Finds, builds and describes one PettingZoo game, and gives both its interfaces one form."""

import abc
import functools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..core.errors import ConfigError, suggest
from ..core.imports import import_class, import_module, is_import_path, require_extra
from ..core.objects import given_object, is_given, register_given_ids
from ..core.spaces import GLOBAL_STATE, EnvConfig, Group, Part, Spaces
from .describe import describe
from .failures import explaining
from .gymnasium_env import apply_wrappers, make_one
from .layout import interpret
from .names import is_registry_id, name_for, split_id

_LARGEST_STATE = 10_000


class Turn(NamedTuple):
    """What one agent is told. Unless its episode has ended, it must act next."""

    agent: str
    observation: Any
    """None if the game gave none, as it need not for an agent that has left."""
    reward: float
    """The sum of the agent's rewards since its last action."""
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]


class Game(abc.ABC):
    """A game that takes actions and gives turns. It is over when no turn asks for an action."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.agents = {str(agent): agent for agent in env.possible_agents}
        """PettingZoo's own ids, which need not be text, by name."""
        self.last_rewards: Mapping[str, float] = {}
        """What the last step paid each agent."""

    @abc.abstractmethod
    def reset(self, seed: int | None) -> list[Turn]: ...

    @abc.abstractmethod
    def step(self, actions: Mapping[str, Any]) -> list[Turn]: ...

    def close(self) -> None:
        self.env.close()


class ParallelGame(Game):
    def reset(self, seed: int | None) -> list[Turn]:
        observations, infos = self.env.reset(seed=seed)
        return self._turns([], observations, {}, {}, {}, infos)

    def step(self, actions: Mapping[str, Any]) -> list[Turn]:
        by_id = {self.agents[name]: action for name, action in actions.items()}
        turns = self._turns(list(by_id), *self.env.step(by_id))
        self.last_rewards = {turn.agent: turn.reward for turn in turns}
        return turns

    def _turns(self, moved: list[Any], *results: Mapping[Any, Any]) -> list[Turn]:
        observations, rewards, terminations, truncations, infos = results
        present = dict.fromkeys(self.env.agents)
        turns = []
        for agent in dict.fromkeys((*moved, *present, *rewards)):
            is_cut = bool(truncations.get(agent)) and not terminations.get(agent)
            has_ended = not is_cut and bool(terminations.get(agent) or agent not in present)
            seen = observations.get(agent) if is_cut or has_ended else observations[agent]
            reward = float(rewards.get(agent, 0))
            turns.append(Turn(str(agent), seen, reward, has_ended, is_cut, infos.get(agent) or {}))
        return turns


class TurnBasedGame(Game):
    def reset(self, seed: int | None) -> list[Turn]:
        self.env.reset(seed=seed)
        return self._turns()

    def step(self, actions: Mapping[str, Any]) -> list[Turn]:
        (action,) = actions.values()
        self.env.step(action)
        rewards = self.env.rewards
        self.last_rewards = {str(agent): float(reward) for agent, reward in rewards.items()}
        # An agent that has left gets no more turns, in which `last()` would tell of its rewards.
        late = (a for a in rewards.keys() - set(self.env.agents) if rewards[a])
        return [
            Turn(str(a), None, float(rewards[a]), True, False, {}) for a in late
        ] + self._turns()

    def _turns(self) -> list[Turn]:
        """Returns the next turn, after those of ended agents, which bring their last rewards."""
        env = self.env
        turns = []
        while env.agents:
            seen, reward, has_ended, is_cut, info = env.last()
            ends = (bool(has_ended), bool(is_cut and not has_ended))
            turns.append(Turn(str(env.agent_selection), seen, float(reward), *ends, info or {}))
            if not any(ends):
                break
            if len(turns) > len(self.agents):
                raise RuntimeError("an agent that has ended must leave `agents` on step(None)")
            env.step(None)
        return turns


def find_maker(env_id: str) -> Callable[..., Any]:
    require_extra("pettingzoo", "pettingzoo")
    register_given_ids()
    name = split_id(env_id)[1]
    with explaining(f"Importing {name!r} for env.id"):
        if is_given(name):
            given: Callable[..., Any] = given_object(name, "env.id")
            return given
        if is_registry_id(name):
            return find_registered(name) or _unknown_id(name)
        if is_import_path(name):
            return import_class(name, _interfaces(), "env.id")
        module = import_module(name, "env.id")
    for function in ("parallel_env", "env"):  # the first is quicker, where a game has both
        if callable(maker := getattr(module, function, None)):
            found: Callable[..., Any] = maker
            return found
    raise ConfigError(
        f"{name} has no function `parallel_env` or `env`. In env.id, name a game's module, as in "
        "pettingzoo:mpe2.simple_spread_v4, or a class, as in pettingzoo:my_module:MyGame."
    )


def find_registered(name: str) -> Callable[..., Any] | None:
    """Returns the maker of a game in PettingZoo's registry, given as `ID` or as `module:ID`."""
    module, _, game_id = name.rpartition(":")
    if module := module or ("mpe2" if game_id.startswith("mpe/") else ""):
        import_module(module, "env.id")
    game_id = re.sub(r"_v(\d+)$", r"-v\1", game_id)
    for kind, ids in _registries().items():
        if game_id in ids:
            return functools.partial(_make_registered, kind, game_id)
    return None


def _registries() -> dict[str, Collection[str]]:
    """Returns the registered ids, the quicker interface first. PettingZoo has them from 1.28."""
    import pettingzoo

    return {kind: getattr(pettingzoo, f"{kind}_registry", ()) for kind in ("parallel", "aec")}


def _make_registered(kind: str, game_id: str, render_mode: str | None = None, **args: Any) -> Any:
    import pettingzoo

    return pettingzoo.make(
        kind, game_id, **args | ({"render_mode": render_mode} if render_mode else {})
    )


def _unknown_id(name: str) -> NoReturn:
    known = {game_id for ids in _registries().values() for game_id in ids}
    hint = suggest(name, sorted(known)) if known else "Such ids need PettingZoo 1.28 or later."
    raise ConfigError(f"PettingZoo has no game {name!r}. {hint}")


def build_game(config: EnvConfig, rendering: bool) -> Game:
    make = find_maker(config.id)
    with explaining(f"Making {config.id} from env.id and env.args"):
        env = make_one(make, config.args, rendering)
    env = apply_wrappers(env, config, _interfaces())
    if not isinstance(env, _interfaces()):
        raise ConfigError(f"{config.id} must be a ParallelEnv or an AECEnv, not {type(env)}.")
    if not getattr(env, "possible_agents", None):
        raise ConfigError(f"{config.id} must list every agent that can join in `possible_agents`.")
    return (ParallelGame if isinstance(env, _interfaces()[0]) else TurnBasedGame)(env)


def _interfaces() -> tuple[type[Any], type[Any]]:
    from pettingzoo import AECEnv, ParallelEnv

    return ParallelEnv, AECEnv


def describe_game(game: Game, config: EnvConfig, masked_by_info: Collection[str]) -> Spaces:
    """Returns the spaces of a game that has been reset. Agents with equal ones share a policy.

    `masked_by_info` names the agents that have an action mask in `info`.
    """
    kinds: list[tuple[Any, Any]] = []
    members: dict[int, list[str]] = {}
    for name, agent in game.agents.items():
        with explaining(f"Reading the spaces of {name!r} in {config.id}"):
            kind = (game.env.observation_space(agent), game.env.action_space(agent))
        kinds += [kind] * (kind not in kinds)
        members.setdefault(kinds.index(kind), []).append(name)
    state = {GLOBAL_STATE: _state_part(game, config)} if config.global_state else {}
    groups: dict[str, Group] = {}
    for kind, agents in zip(kinds, members.values(), strict=True):
        has_masks = any(agent in masked_by_info for agent in agents)
        spaces = describe(*kind, config.action_masks, "info" if has_masks else None)
        spaces = spaces.model_copy(update={"observations": spaces.observations | state})
        groups[name_for(agents, groups)] = Group(agents=tuple(agents), spaces=spaces)
    return interpret(Spaces(observations={}, actions={}, policies=groups), config)


def _state_part(game: Game, config: EnvConfig) -> Part:
    with explaining(f"Calling state() of {config.id}, for env.global_state,"):
        size = np.asarray(game.env.state(), np.float32).size
    if size > _LARGEST_STATE:
        raise ConfigError(
            f"The state of {config.id} has {size:,} numbers, and a critic takes {_LARGEST_STATE:,} "
            "at most. Shrink it in a wrapper, or remove env.global_state."
        )
    return Part(kind="vector", shape=(size,))
