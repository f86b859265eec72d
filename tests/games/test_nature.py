"""What random play shows of a game, and rewards that come after an agent has left."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv
from rollouts import make_job
from toy_games import Nim

from headrace.core.errors import ConfigError
from headrace.core.spaces import EnvConfig
from headrace.envs.factory import find_spaces, make_envs
from headrace.envs.game_nature import find_nature
from headrace.envs.names import user_modules


def winner(random, prizes):
    return random.permutation(prizes)


def teams(random, red, blue, noise=0.0):
    lead = random.choice([-1, 1])
    return np.array([lead] * red + [-lead] * blue) + noise * random.normal(size=red + blue)


ALONE = (("a",), ("b",))
ONE_STEP_GAMES = {
    "1 or -1": (lambda r: winner(r, [1, -1]), "competitive", ALONE),
    "1 or 0": (lambda r: winner(r, [1, 0]), "competitive", ALONE),
    "1 or 0, and draws": (lambda r: winner(r, [1, 0]) * (r.random() < 0.8), "competitive", ALONE),
    "a cost of time": (lambda r: winner(r, [1, -1]) - r.random() / 20, "competitive", ALONE),
    "one winner of three": (lambda r: winner(r, [1, 0, 0]), "competitive", (*ALONE, ("c",))),
    "two a side": (lambda r: teams(r, 2, 2), "competitive", (("a", "b"), ("c", "d"))),
    "shaped": (lambda r: teams(r, 2, 2, 0.03), "competitive", (("a", "b"), ("c", "d"))),
    "one against two": (lambda r: teams(r, 1, 2), "competitive", (("a",), ("b", "c"))),
    "shared": (lambda r: [r.normal()] * 2, "cooperative", ()),
    "constant": (lambda r: [1, 2], "cooperative", ()),
    "each for itself": (lambda r: r.random(2) < 0.3, "cooperative", ()),
    "rare successes": (lambda r: r.random(2) < 0.03, "cooperative", ()),
    "partly opposed": (lambda r: teams(r, 1, 1, 0.7), "mixed", ()),
    "never paid": (lambda r: [0, 0], "unknown", ()),
}


@pytest.mark.parametrize("name", ONE_STEP_GAMES)
def test_a_games_nature_and_teams_follow_from_its_rewards(name):
    pay, *expected = ONE_STEP_GAMES[name]
    for seed in range(10):
        random = np.random.default_rng(seed)
        rows = [dict(zip("abcd", map(float, pay(random)), strict=False)) for _ in range(200)]
        assert list(find_nature(list(rows[0]), rows, rows)) == expected


def test_rewards_that_are_taken_back_still_show_a_common_interest():
    steps = [{"a": 1.0, "b": 1.0}, {"a": -1.0, "b": -1.0}]
    assert find_nature("ab", steps, [{"a": 0.0, "b": 0.0}]) == ("cooperative", ())


class Doubles(ParallelEnv):
    """The side with more 1s wins `prize`. The scout leaves first, and is paid at the end."""

    metadata = {}
    possible_agents = ["red_scout", "blue_0", "red_1", "blue_1"]

    def __init__(self, prize=1.0):
        self.prize = prize

    def observation_space(self, agent):
        return Box(0, 9, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return {a: np.zeros(1) for a in self.agents}, {}

    def step(self, actions):
        self.time += 1
        if self.time == 1:
            self.lead = np.sign(sum(n if "red" in a else -n for a, n in actions.items()))
        rewards = dict.fromkeys(actions, 0.0)
        self.agents = self.possible_agents[1:]
        if self.time == 3:
            gain = self.prize * self.lead
            rewards = {a: gain if "red" in a else -gain for a in self.possible_agents}
            self.agents = []
        ends = {a: a not in self.agents for a in actions}
        return {a: np.full(1, self.time) for a in actions}, rewards, ends, {}, {}


class Bequest(Nim):
    """Player 0 leaves after one move, and gets 5 when player 1 has made two."""

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.stones -= 1
        self.terminations[mover] = self.stones in (9, 7)
        self.rewards = {0: 5 * (self.stones == 7), 1: 0}
        self.agent_selection = 1
        self._deads_step_first()
        return None


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    import toy_games

    for game in (Doubles, Bequest):
        monkeypatch.setattr(toy_games, game.__name__, game, raising=False)


def test_team_mates_are_one_side_whatever_the_seed():
    for seed in (0, 7):
        config = make_job("pettingzoo:toy_games:Doubles", f"seed={seed}").spec.self_play
        assert config.sides == (("red_scout", "red_1"), ("blue_0", "blue_1"))


def test_where_random_play_shows_nothing_self_play_is_not_guessed(monkeypatch, caplog):
    monkeypatch.setattr("headrace.envs.games._MAX_SEARCH_MOVES", 0)
    assert not make_job("pettingzoo:toy_games:Doubles", "env.args.prize=0").spec.self_play
    assert "set self_play to true" in caplog.text


@pytest.mark.parametrize(("game", "reward", "last"), [("Doubles", 1, [1]), ("Bequest", 5, [9])])
def test_a_reward_after_an_agent_has_left_goes_to_its_last_action(game, reward, last, cleanup):
    envs = make_envs(EnvConfig(id=f"pettingzoo:toy_games:{game}"), None, 1, 0)
    cleanup.callback(envs.close)
    found, episodes = [], []
    while len(episodes) < 2:
        step = envs.receive()
        episodes += step.episodes
        for policy, (ids, _, outcomes) in step.rows.items():
            if 0 in outcomes.ids:
                seen = outcomes.last_observations[0]["observation"].tolist()
                found.append((outcomes.rewards[0], outcomes.terminated[0], seen))
            envs.send(policy, ids, {"action": (ids == 0).astype(int)})
    assert found == [(reward, True, last)] * 2
    assert [next(iter(each.returns.values())) for each in episodes] == [reward] * 2


def test_pettingzoos_registered_ids_name_the_same_games():
    for game_id, module in (
        ("classic/tictactoe-v3", "pettingzoo.classic.tictactoe_v3"),
        ("mpe/simple_push_v3", "mpe2.simple_push_v3"),
    ):
        by_id, by_module = (EnvConfig(id=f"pettingzoo:{name}") for name in (game_id, module))
        assert find_spaces(by_id) == find_spaces(by_module)
        assert not user_modules(by_id)
    assert user_modules(EnvConfig(id="pettingzoo:mine:ns/Game-v0")) == {"mine"}
    with pytest.raises(ConfigError, match="Did you mean 'classic/tictactoe-v3'"):
        find_spaces(EnvConfig(id="pettingzoo:classic/tictactoe-v2"))
    with pytest.raises(ConfigError, match=r"Set env\.id to pettingzoo:classic/chess-v6"):
        find_spaces(EnvConfig(id="classic/chess-v6"))
