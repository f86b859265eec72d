import pickle

import gymnasium
import numpy as np
import pytest
import torch
from support import ROOT

from headrace.api import ConfigError, load_policy

FORMATS = ROOT / "tests/formats"
OBSERVATIONS = np.random.default_rng(0).normal(size=(12, 5, 4)).astype(np.float32)


def state_of(policy):
    """Returns the recurrent state, which tells more than two discrete actions do."""
    return policy._runner._states.copy()


def test_each_row_of_a_batch_has_the_state_and_frames_of_a_policy_of_its_own():
    batched, *alone = (load_policy(FORMATS / "run-1-recurrent") for _ in range(6))
    for time, rows in enumerate(OBSERVATIONS):
        actions = batched.act_batch([rows, list(rows), torch.tensor(rows)][time % 3])
        assert actions.tolist() == [one.act(row) for one, row in zip(alone, rows, strict=True)]
        expected = np.concatenate([state_of(one) for one in alone])
        np.testing.assert_allclose(state_of(batched), expected, atol=1e-5)
        row = time % 5
        batched.reset([row] if time % 2 else np.arange(5) == row)
        alone[row].reset()
    with pytest.raises(ConfigError, match=r"Call reset\(\) before changing"):
        batched.act_batch(OBSERVATIONS[0, :2])
    batched.reset()
    assert batched.act_batch(OBSERVATIONS[0, :2]).shape == (2,)


def test_a_batch_of_actions_fits_a_vector_environment_of_any_size():
    policy = load_policy(FORMATS / "run-2-sac")
    for size in (3, 1):
        envs = gymnasium.make_vec("Pendulum-v1", size)
        assert policy.act_batch(envs.reset(seed=0)[0], greedy=False) in envs.action_space


def test_each_row_obeys_its_own_mask():
    policy = load_policy(FORMATS / "run-2-policies", policy="scout_0")
    actions = policy.act_batch(np.zeros((4, 3)), greedy=False, masks=np.eye(4))
    assert actions.tolist() == [0, 1, 2, 3]


def test_a_pickled_policy_goes_on_from_the_same_state():
    policy = load_policy(FORMATS / "run-1-recurrent")
    policy.act_batch(OBSERVATIONS[0])
    other = pickle.loads(pickle.dumps(policy))
    for rows in OBSERVATIONS[1:]:
        assert policy.act_batch(rows).tolist() == other.act_batch(rows).tolist()
    assert (state_of(policy) == state_of(other)).all()
