"""Environments that use their process freely, old ones, and wrappers with state."""

import signal

import numpy as np
import pytest
import support
from rollouts import CPU, make_job
from support import act

from headrace.agents.factory import make_policy
from headrace.agents.inference import PolicyRunner
from headrace.agents.local_inference import LocalInference
from headrace.core.errors import ConfigError
from headrace.core.spaces import EnvConfig
from headrace.envs.factory import find_spaces


@pytest.mark.parametrize("processes", [0, 2])
def test_copies_differ_though_their_module_seeds_the_process(make, processes):
    def starts(seed):
        return make("unruly:Unruly-v0", 2, seed, processes=processes).first["observation"]

    drawn = np.concatenate([starts(1), starts(2)])
    assert len(set(drawn.flat)) == drawn.size
    assert np.array_equal(starts(1), drawn[:2])


def test_an_environment_that_seeds_torch_does_not_freeze_the_policys_draws(make):
    spec = make_job("unruly:Unruly-v0").spec
    env = make("unruly:Unruly-v0", args={"habits": ["seeds torch"]})
    runner, taken = PolicyRunner(LocalInference(make_policy(spec, CPU), 3), spec, 1), set()
    for _ in range(40):
        support.step(env, actions := runner.act(np.arange(1), env.first).answer.actions)
        taken.add(actions["action"].item())
    assert len(taken) > 5


def test_signal_handlers_are_put_back(make):
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    make("unruly:Unruly-v0", args={"habits": ["signals"]})
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before


@pytest.mark.parametrize(
    ("env_id", "settings", "said"),
    [
        ("unruly:NoSeed-v0", {}, "old Gym: reset must take `seed`"),
        ("unruly:NoInfo-v0", {}, r"old Gym: reset must return \(observation, info\)"),
        ("unruly:FourValues-v0", {}, "old Gym: step must return 5 values"),
        ("unruly:FourValues-v0", {"args": {"max_episode_steps": 5}}, "step must return 5 values"),
        ("MiniGrid-Empty-5x5-v0", {}, "name that too, as in my_module:MiniGrid-Empty-5x5-v0"),
        ("unruly:Warehouse-v0", {}, "Importing unruly must call gymnasium.register"),
    ],
)
def test_an_old_or_unknown_environment_is_told_what_to_change(make, env_id, settings, said):
    with pytest.raises(ConfigError, match=said):
        act(make(env_id, **settings), 0)


def test_a_list_serves_where_a_wrapper_wants_a_tuple():
    wrapper = {"type": "gymnasium.wrappers:ReshapeObservation", "args": {"shape": [2, 2]}}
    spaces = find_spaces(EnvConfig(id="CartPole-v1", wrappers=[wrapper]))
    assert spaces.observation_layout.shape == (2, 2)
