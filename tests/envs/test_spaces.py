import json
import re

import numpy as np
import pytest
import support
from gymnasium import spaces as gym
from toy_envs import Scripted

from headrace.core.errors import ConfigError, HeadraceError
from headrace.core.spaces import EnvConfig, Head, Spaces
from headrace.envs.conversion import Conversion
from headrace.envs.factory import find_spaces

VECTOR, CHOICE = gym.Box(-1, 1, (2,)), gym.Discrete(2)
HEADS = gym.Dict(
    [
        ("move", gym.Discrete(3, start=-1)),
        ("aim", gym.Box(np.float32([0, -4]), np.float32([10, 0.1]))),
        ("hands", gym.Tuple([gym.MultiDiscrete([2, 3], start=[5, 0]), gym.MultiBinary(2)])),
    ]
)
CHOSEN = {
    "action.move": np.array([0]),
    "action.aim": np.float32([[0.5, 7]]),
    "action.hands.0.0": np.array([1]),
    "action.hands.0.1": np.array([2]),
    "action.hands.1": np.array([[True, False]]),
}
FLAT_MASK = [1, 0, 1, 0, 1, 1, 1, 0, 0, 1]
NESTED_MASK = {"hands": (([0, 1], np.int8([1, 1, 0])), [0, 1]), "move": np.int8([1, 0, 1])}
MASKS = {
    "mask.move": [True, False, True],
    "mask.hands.0.0": [False, True],
    "mask.hands.0.1": [True, True, False],
    "mask.hands.1": [False, True],
}


def scripted(observations=VECTOR, actions=CHOICE, action_masks=True, **args):
    args |= {"observation_space": observations, "action_space": actions}
    config = EnvConfig(id="toy_envs:Scripted-v0", action_masks=action_masks)
    return config.model_copy(update={"args": args})  # unchecked: these are live objects


def as_lists(arrays, row=0, prefix=""):
    return {name: a[row].tolist() for name, a in arrays.items() if name.startswith(prefix)}


def reloaded(spaces):
    loaded = Spaces.model_validate(json.loads(json.dumps(spaces.model_dump(), sort_keys=True)))
    assert loaded == spaces
    return Conversion(loaded)


def test_nested_observations_become_named_arrays(make):
    space = gym.Dict(
        grid=gym.Box(0, 9, (2, 2), np.int16),
        pair=gym.Tuple([gym.Discrete(3, start=5), gym.MultiDiscrete([2, 4], start=[0, -1])]),
        flags=gym.MultiBinary(3),
        speed=gym.Box(0, 1, (), np.float64),
    )
    raw = {"grid": [[1, 2], [3, 4]], "pair": (7, [1, -1]), "flags": [1, 0, 1], "speed": 0.5}
    env = make(scripted(space, script=[raw]), count=2)
    expected = {
        "observation.grid": [1, 2, 3, 4],
        "observation.pair.0": [2],
        "observation.pair.1": [1, 0],
        "observation.flags": [1, 0, 1],
        "observation.speed": [0.5],
    }
    assert as_lists(env.first, 1) == expected == as_lists(reloaded(env.spaces).observation(raw))
    for name, array in env.first.items():
        part = env.spaces.observations[name]
        assert (array.dtype, array.shape) == (part.dtype, (2, *part.shape))
    assert env.spaces.observations["observation.pair.1"].sizes == (2, 4)


@pytest.mark.parametrize(
    ("shape", "arranged"),
    [
        ((40, 36, 3), lambda x: x),
        ((4, 40, 36), lambda x: np.moveaxis(x, 0, -1)),
        ((40, 36), lambda x: x[..., None]),
        ((8, 8), lambda x: x.ravel().astype(np.float32)),
    ],
)
def test_images_come_out_channels_last_and_small_tables_as_vectors(make, shape, arranged):
    space = gym.Box(0, 255, shape, np.uint8, seed=0)
    raw = space.sample()
    found = make(scripted(space, script=[raw])).first["observation"][0]
    assert found.dtype == arranged(raw).dtype
    assert np.array_equal(found, arranged(raw))


def test_heads_are_put_back_together_shifted_clipped_and_rescaled(make):
    env = make(scripted(actions=HEADS))
    assert env.spaces.actions == {
        "action.move": Head(kind="choice", size=3),
        "action.aim": Head(kind="continuous", size=2),
        "action.hands.0.0": Head(kind="choice", size=2),
        "action.hands.0.1": Head(kind="choice", size=3),
        "action.hands.1": Head(kind="bits", size=2),
    }
    assert not support.step(env, CHOSEN).failed
    for action in (Scripted.last_action, reloaded(env.spaces).actions(CHOSEN)[0]):
        assert HEADS.contains(action)
        assert action["move"] == -1
        assert action["aim"].tolist() == [7.5, np.float32(0.1)]
        assert [hand.tolist() for hand in action["hands"]] == [[6, 2], [1, 0]]


@pytest.mark.parametrize("mask", [FLAT_MASK, NESTED_MASK], ids=["flat", "nested"])
@pytest.mark.parametrize("by", ["observation", "info", "method"])
def test_masks_are_found_and_follow_the_episode(make, by, mask):
    masks, raw = [mask, np.ones(10), np.zeros(10)], np.zeros(2)
    if by == "observation":
        script = [{"x": raw, "action_mask": m} for m in masks]
        space, raw = gym.Dict(x=VECTOR, action_mask=gym.MultiBinary(10)), script[0]
        env = make(scripted(space, HEADS, script=script))
    else:
        env = make(scripted(actions=HEADS, masks=masks, by=by))
    assert [part.kind for part in env.spaces.observations.values()] == ["vector"] + ["mask"] * 4
    assert as_lists(env.first, prefix="mask") == MASKS
    assert support.step(env, CHOSEN).observations["mask.move"].all()
    last = support.step(env, CHOSEN)
    assert as_lists(last.observations, prefix="mask") == MASKS
    assert last.last_observations[0]["mask.move"].all()  # forbidding all forbids none
    assert not last.last_observations[0]["mask.hands.1"].any()  # but every bit can stay 0
    assert as_lists(reloaded(env.spaces).observation(raw, mask), prefix="mask") == MASKS


def test_a_mask_that_is_left_out_allows_everything():
    convert = Conversion(find_spaces(scripted(actions=HEADS, masks=[FLAT_MASK])))
    assert convert.observation([0, 0])["mask.move"].all()
    partial = convert.observation([0, 0], {"move": [0, 0, 1]})
    assert partial["mask.move"].tolist() == [[False, False, True]]
    assert partial["mask.hands.1"].all()


def test_masks_can_be_turned_off():
    space = gym.Dict(x=VECTOR, action_mask=gym.MultiBinary(2))
    parts = find_spaces(scripted(space, masks=[[1, 0]], action_masks=False)).observations
    assert {name: part.kind for name, part in parts.items()} == {
        "observation.x": "vector",
        "observation.action_mask": "vector",
    }


@pytest.mark.parametrize(
    ("spaces", "said"),
    [
        ({"actions": gym.Tuple([CHOICE, gym.OneOf([CHOICE])])}, "'action.1' is a OneOf"),
        ({"observations": gym.Tuple([CHOICE, gym.Text(4)])}, "'observation.1' is a Text"),
        ({"observations": gym.Sequence(CHOICE)}, "'observation' is a Sequence"),
        ({"observations": gym.Graph(VECTOR, None)}, "'observation' is a Graph"),
        ({"observations": gym.Dict(a=gym.Dict())}, "'observation.a' is an empty Dict"),
        ({"observations": gym.Box(0, 1, (0,))}, "'observation' is an empty Box"),
        ({"actions": gym.Dict({"a.b": CHOICE, "a": gym.Dict(b=CHOICE)})}, "named 'action.a.b'"),
        ({"observations": gym.Dict({"a\n": VECTOR})}, "printable characters"),
        ({"observations": gym.Dict({"a" * 120: VECTOR})}, "at most 112"),
        ({"actions": gym.MultiDiscrete([2] * 243)}, "243 action heads"),
    ],
)
def test_spaces_that_cannot_be_trained_are_refused_by_name(spaces, said):
    with pytest.raises(ConfigError, match=re.escape(said)):
        find_spaces(scripted(**spaces))


@pytest.mark.parametrize(
    ("space", "bad", "said"),
    [
        (VECTOR, [0, 0, 0], "'observation' has shape (3,), but its space has (2,)"),
        (VECTOR, [0, None], "'observation' holds object values"),
        (gym.Discrete(3, start=1), 0, "'observation' holds 0, but its space has 1 to 3"),
        (gym.MultiDiscrete([2, 3]), [0, 3], "holds 3, but its space has 0 to 2"),
        (gym.Dict(x=VECTOR), {"y": [0, 0]}, "'observation.x' is missing"),
        (gym.Box(0, 255, (8, 8, 3), np.uint8), np.ones((8, 8, 3)), "holds float64 values"),
    ],
)
def test_an_observation_outside_its_space_is_an_error(make, space, bad, said):
    env = make(scripted(space, script=[space.sample(), bad]))
    with pytest.raises(HeadraceError, match=re.escape(said)):
        support.step(env, {"action": np.array([0])})


@pytest.mark.parametrize(
    ("mask", "said"),
    [([1, 1], "'action' has 2 entries, but needs 10"), ({"mov": [1]}, "has 'mov', which 'action'")],
)
def test_a_mask_that_does_not_fit_is_an_error(mask, said):
    with pytest.raises(HeadraceError, match=said):
        find_spaces(scripted(actions=HEADS, masks=[mask]))
