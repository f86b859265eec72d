"""PettingZoo's two interfaces as one: actions go in, and turns come out."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Turn(NamedTuple):
    """What one agent is told. Unless its episode has ended, it must move next."""

    agent: str
    observation: Any
    """None if the game gave none, as it need not for an agent that has left."""
    reward: float
    """All that came since its last move."""
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]


class Game:
    """It is over when no turn asks for a move."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.agents = {str(agent): agent for agent in env.possible_agents}
        """PettingZoo's own ids, which need not be text, by name."""

    def reset(self, seed: int | None) -> list[Turn]:
        raise NotImplementedError

    def step(self, actions: Mapping[str, Any]) -> list[Turn]:
        raise NotImplementedError


class ParallelGame(Game):
    def reset(self, seed: int | None) -> list[Turn]:
        observations, infos = self.env.reset(seed=seed)
        return self._turns([], observations, {}, {}, {}, infos)

    def step(self, actions: Mapping[str, Any]) -> list[Turn]:
        by_id = {self.agents[name]: action for name, action in actions.items()}
        return self._turns(list(by_id), *self.env.step(by_id))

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
        return self._turns()

    def _turns(self) -> list[Turn]:
        """An agent whose episode has ended has one more turn, which brings its last reward."""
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
