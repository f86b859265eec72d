"""Spaces that are typed by hand, and the settings that make no sense for outside simulators."""

import numpy as np
import pytest
from gymnasium import spaces
from rollouts import make_job

from headrace.agents.spec import RunSpec
from headrace.core.errors import ConfigError
from headrace.core.spaces import EnvConfig
from headrace.envs.describe import describe


@pytest.mark.parametrize(
    ("typed", "space"),
    [
        ("{type: box, low: [-1, 0], high: 2}", spaces.Box(np.float32([-1, 0]), np.float32(2))),
        ("{type: Box, low: -.inf, high: [1, inf]}", spaces.Box(-np.inf, np.float32([1, np.inf]))),
        ("{type: box, shape: 3, dtype: float64}", spaces.Box(-np.inf, np.inf, (3,), np.float64)),
        ("{type: box, shape: [2, 2], dtype: uint8}", spaces.Box(0, 255, (2, 2), np.uint8)),
        ("{type: discrete, n: 3, start: -1}", spaces.Discrete(3, start=-1)),
        ("{type: MultiDiscrete, nvec: [2, 5]}", spaces.MultiDiscrete([2, 5])),
        ("{type: multi_binary, n: 4}", spaces.MultiBinary(4)),
        (
            "{type: dict, spaces: {a: {type: tuple, spaces: [{type: discrete, n: 2}]}}}",
            spaces.Dict(a=spaces.Tuple([spaces.Discrete(2)])),
        ),
    ],
)
def test_a_typed_space_is_gymnasiums_and_travels_with_the_weights(remote_job, typed, space):
    spec = remote_job(observation_space=typed, action_space=typed).spec
    assert spec.spaces == describe(space, space, EnvConfig(id="any"))
    assert RunSpec.from_metadata(spec.to_metadata(finished=False)) == spec


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [
        ("null", "set env.observation_space and env.action_space"),
        ("{type: bx}", "Did you mean 'box'"),
        ("{type: box, low: 0, high: 1}", "needs a `shape`"),
        ("{type: box, low: [0, 0], high: [1, 1, 1]}", r"high has the shape \(3,\)"),
        ("{type: box, low: [2], high: [1]}", "low must not be above high"),
        ("{type: box, low: [a]}", "should be a number"),
        ("{type: box, low: [[0], 0]}", "equal lengths"),
        ("{type: box, high: [300], dtype: uint8}", "must fit uint8"),
        ("{type: box, shape: [99999, 99999]}", "may hold 1 to"),
        ("{type: discrete}", "needs `n`"),
        ("{type: discrete, n: 2, shape: [2]}", "but no shape"),
        ("{type: dict, spaces: {a: {type: box, shap: [1]}}}", r"spaces\.a\.shap.*Did you mean"),
        ("{type: discrete, n: 2, masked: true}", "is for an env.action_space"),
    ],
)
def test_a_mistake_in_a_space_is_named(remote_job, typed, complaint):
    with pytest.raises(ConfigError, match=complaint):
        remote_job(observation_space=typed)


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("eval.every_steps=100", r"evaluation=True.*remove eval\.every_steps"),
        ("learner.fixed_lag=0", "never wait for the learner"),
        ("env.args.gravity=3", r"remove env\.args"),
        ("env.listen=50060", r"env\.listen"),
        ("env.listen=localhost", "Write HOST:PORT"),
    ],
)
def test_a_setting_that_cannot_reach_a_simulator_is_refused(remote_job, setting, complaint):
    with pytest.raises(ConfigError, match=complaint):
        remote_job(setting)


def test_spaces_are_not_ignored_for_an_environment_that_has_its_own():
    with pytest.raises(ConfigError, match=r"set env\.id to remote"):
        make_job("CartPole-v1", "env.action_space={type: discrete, n: 5}")
