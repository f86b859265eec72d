"""Small games whose every reward and ending is known."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv
from toy_envs import Cue


class Skirmish(ParallelEnv):
    """Scouts die by action 2, and the medic joins at the third step. Masks come by `info`."""

    metadata = {"render_modes": ["rgb_array"]}
    possible_agents = ["scout_0", "scout_1", "medic"]

    def __init__(self, limit=7, fails_at=None, stranger=False, render_mode=None):
        self.limit, self.fails_at, self.stranger = limit, fails_at, stranger
        self.episode = 0

    def observation_space(self, agent):
        return Box(-np.inf, np.inf, (4 if agent == "medic" else 3,))

    def action_space(self, agent):
        return Discrete(2 if agent == "medic" else 4)

    def state(self):
        return np.float32([self.time, len(self.agents)])

    def render(self):
        return np.full((8, 8, 3), 30 * self.time, np.uint8)

    def _tell(self, agents):
        seen, infos = {}, {}
        for agent in agents:
            place = 3 if agent == "stranger" else self.possible_agents.index(agent)
            seen[agent] = np.float32(
                [self.episode % 2, self.time, place, 9][: 3 + (agent == "medic")]
            )
            infos[agent] = {"time": self.time}
            if agent != "medic":
                infos[agent]["action_mask"] = np.int8([1, 1, 1, self.time % 2])
        return seen, infos

    def reset(self, seed=None, options=None):
        self.episode += 1
        self.time = 0
        self.agents = self.possible_agents[:2]
        return self._tell(self.agents)

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert self.time % 2 or 3 not in actions.values()
        self.time += 1
        if (self.episode, self.time) == self.fails_at:
            raise OSError("the simulator fell over")
        joining = ["stranger" if self.stranger else "medic"] * (self.time == 3)
        told = self.agents + joining
        rewards = {a: self.time + actions[a] / 4 if a in actions else 100.0 for a in told}
        dead = {a: actions.get(a) == 2 for a in told}
        cut = dict.fromkeys(told, self.time == self.limit)
        self.agents = [a for a in told if not (dead[a] or cut[a])]
        seen, infos = self._tell(told)
        return seen, rewards, dead, cut, infos


class Nim(AECEnv):
    """Take one to three of ten stones, and win by the last. After a one, the rival pays 1/8."""

    metadata = {}
    possible_agents = [0, 1]

    def observation_space(self, agent):
        return Discrete(11)

    def action_space(self, agent):
        return Discrete(3, start=1)

    def observe(self, agent):
        return self.stones

    def reset(self, seed=None, options=None):
        self.agents, self.stones, self.agent_selection = [0, 1], 10, 0
        self.rewards, self._cumulative_rewards = {0: 0, 1: 0}, {0: 0, 1: 0}
        self.terminations, self.truncations = {0: False, 1: False}, {0: False, 1: False}
        self.infos = {0: {}, 1: {}}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.stones = max(0, self.stones - action)
        gain = 1 if not self.stones else (action == 1) / 8
        self.rewards = {mover: gain, 1 - mover: -gain}
        self.terminations = dict.fromkeys(self.agents, not self.stones)
        self._cumulative_rewards[mover] = 0
        self._accumulate_rewards()
        self.agent_selection = 1 - mover
        return None


def parallel_env(**arguments):
    return Skirmish(**arguments)


class Cues(ParallelEnv):
    """Each agent plays `toy_envs.Cue` by itself. With two `kinds`, they need two policies."""

    metadata = {}

    def __init__(self, agents=2, kinds=2, continuous=False):
        self.possible_agents = [f"{'ab'[n % kinds]}_{n}" for n in range(agents)]
        self.tasks = {a: Cue(continuous, 3 + (a[0] == "b")) for a in self.possible_agents}

    def observation_space(self, agent):
        return self.tasks[agent].observation_space

    def action_space(self, agent):
        return self.tasks[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        seeds = [None if seed is None else seed + n for n in range(len(self.agents))]
        seen = {a: self.tasks[a].reset(seed=s)[0] for a, s in zip(self.agents, seeds, strict=True)}
        return seen, {agent: {} for agent in self.agents}

    def step(self, actions):
        steps = {agent: self.tasks[agent].step(action) for agent, action in actions.items()}
        self.agents = [agent for agent, step in steps.items() if not step[2]]
        return tuple({agent: step[part] for agent, step in steps.items()} for part in range(5))
