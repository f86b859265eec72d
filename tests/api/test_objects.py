"""Objects from a cell are packed here, and unpacked as a child would, with no process."""

import functools
import importlib.util
import inspect
import linecache
import pickle
import random
import sys
import threading
import traceback
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from support import ROOT
from toy_parts import PassThrough

from headrace.agents.spec import check_allowed
from headrace.api import ConfigError, train
from headrace.api.settings import SettingsConverter
from headrace.core.imports import import_class, import_factory
from headrace.core.objects import Objects, given_object, register_given_ids, using
from headrace.core.seeding import seeded
from headrace.experiment.checks import _may_be_renamed
from headrace.experiment.sources import assign

SCALE = 3


class Dice(gymnasium.Env):
    """Is in a module that pytest loaded from its path, which no child can import."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, table=None):
        self.table = table
        self.generators = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]
        self.same = self.generators[0]

    def scale(self):
        return SCALE


@pytest.fixture(autouse=True)
def _away_from_the_checkout(tmp_path_factory, monkeypatch):
    """From the repository's root, a child could import this module after all."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry != str(ROOT)])


def sent(**settings):
    """Returns the plain settings, and the objects as they arrive in a child."""
    converter = SettingsConverter()
    raw = assign({}, converter.convert(settings))
    return raw, pickle.loads(pickle.dumps(converter.objects))


def copies(env, count=2):
    raw, objects = sent(env=env)
    with using(objects):
        make = given_object(raw["env"]["id"], "env.id")
        return [seeded(seed)(make)() for seed in range(count)]


def draws(dice):
    return [generator.random() for generator in dice.generators]


def test_settings_hold_a_path_for_what_can_be_imported_and_else_a_label():
    wrappers = [gymnasium.wrappers.ClipAction, lambda env: 1, "a:B", lambda env: 2]
    args = {"file": Path("a/b"), "shape": (np.int64(2), np.float32(0.1)), "on": np.bool_(True)}
    raw, objects = sent(env={"id": Dice, "wrappers": wrappers, "args": args}, network=PassThrough)
    names = ["gymnasium.wrappers.transform_action:ClipAction", "python:lambda", "a:B"]
    assert raw == {
        "env": {
            "id": "python:Dice",
            "wrappers": [{"type": name} for name in (*names, "python:lambda_2")],
            "args": {"file": "a/b", "shape": [2, 0.1], "on": True},
        },
        "network": {"type": "toy_parts:PassThrough"},
    }
    with using(objects):
        assert import_factory("python:lambda_2", gymnasium.Wrapper, "wrapper")(None) == 2
        with pytest.raises(ConfigError, match="should be a subclass of Module"):
            import_class("python:lambda", torch.nn.Module, "algorithm.type")


def test_arguments_that_no_file_could_hold_travel_with_the_class():
    (dice,) = copies({"id": Dice, "args": {"table": np.eye(2)}}, 1)
    assert (dice.table == np.eye(2)).all()


def test_each_run_keeps_its_own_version_of_a_class_and_the_callers_is_untouched(monkeypatch):
    method = Dice.scale
    (first,) = copies(Dice, 1)
    monkeypatch.setitem(globals(), "SCALE", 4)
    (second,) = copies(Dice, 1)
    assert (first.scale(), second.scale()) == (3, 4)
    assert Dice.scale is method


def test_a_traceback_from_a_cell_shows_its_lines_and_no_others_travel(monkeypatch):
    cell = ["key = 'hunter2'\n", "def make():\n", "    return 1 / 0\n"]
    namespace = {"__name__": "__main__"}
    exec(compile("".join(cell), "cell-7.py", "exec"), namespace)
    monkeypatch.setattr(linecache, "cache", {"cell-7.py": (0, None, cell, "cell-7.py")})
    _, objects = sent(env=namespace["make"])
    linecache.cache.clear()
    with pytest.raises(ZeroDivisionError) as raised:
        objects.load("python:make")()
    last = traceback.extract_tb(raised.tb)[-1]
    assert (last.filename, last.lineno, last.line) == ("cell-7.py", 3, "return 1 / 0")
    assert b"hunter2" not in objects.pickles["python:make"]


def test_a_module_that_was_loaded_from_a_path_travels_by_value(tmp_path, monkeypatch):
    (tmp_path / "elsewhere.py").write_text("def helper(): return 7\ndef make(): return helper()")
    spec = importlib.util.spec_from_file_location("elsewhere", tmp_path / "elsewhere.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "elsewhere", module)
        _, objects = sent(env=module.make)
    assert objects.load("python:make")() == 7


@pytest.mark.parametrize("give", [lambda env: env, lambda env: lambda: env], ids=["as is", "held"])
def test_copies_of_an_instance_share_neither_state_nor_random_numbers(give):
    original = Dice(table=[1])
    first, second = copies(give(original))
    assert first.table == second.table == [1]
    assert first.table is not second.table
    assert first.same is first.generators[0]
    drawn = draws(first)
    assert not set(drawn) & set(draws(second))
    assert drawn == draws(copies(give(original), 1)[0])
    assert draws(original) == draws(Dice())


def test_a_function_that_holds_an_instance_keeps_its_parameters():
    held = Dice()
    _, objects = sent(env=lambda num_envs=4: [held] * num_envs)
    with using(objects):
        make = given_object("python:lambda", "env.id")
        assert inspect.signature(make).parameters["num_envs"].default == 4
        assert len(make(num_envs=3)) == 3


def test_a_function_of_a_global_generator_follows_the_seed_of_its_process():
    uniform, rand = random.uniform, np.random.rand
    first, second = copies(lambda: (uniform(0, 1), rand()))
    with seeded(1):
        assert second == (uniform(0, 1), rand()) != first


def test_a_mujoco_instance_keeps_the_changes_made_to_it():
    def roll(env):
        env.reset(seed=0)
        return [env.step(np.ones(3, np.float32))[:2] for _ in range(5)][-1]

    changed = gymnasium.make("Hopper-v5")
    plain = roll(changed)
    changed.unwrapped.model.opt.gravity[2] = -2
    changed.unwrapped.model.body_mass[1] *= 2
    changed.unwrapped._ctrl_cost_weight = 1.0
    (copy,) = copies(changed, 1)
    (seen, reward), (expected, expected_reward) = roll(copy), roll(changed)
    assert (seen.tolist(), reward) == (expected.tolist(), expected_reward)
    assert not np.allclose(seen, plain[0])
    assert copy.unwrapped.mujoco_renderer.model is copy.unwrapped.model


def test_registered_ids_arrive_and_only_the_one_in_use_must_be_picklable(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "Dice", Dice, raising=False)
    spec = gymnasium.envs.registration.EnvSpec
    with monkeypatch.context() as patch:
        patch.setitem(gymnasium.registry, "Dice-v0", spec("Dice-v0", "__main__:Dice"))
        locked = spec("Locked-v0", Dice, kwargs={"table": threading.Lock()})
        patch.setitem(gymnasium.registry, "Locked-v0", locked)
        raw, objects = sent(env="Dice-v0")
        with pytest.raises(ConfigError, match="'Locked-v0' cannot be sent"):
            sent(env="Locked-v0")
    monkeypatch.delattr(sys.modules["__main__"], "Dice")
    monkeypatch.setattr(gymnasium, "registry", {})
    with using(objects):
        register_given_ids()
    assert raw == {"env": {"id": "Dice-v0"}}
    assert gymnasium.registry["Dice-v0"].entry_point().scale() == 3


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"env": [Dice, Dice]}, "one environment, and not a list"),
        ({"env": Dice(threading.Lock())}, "Give a function that builds it"),
        ({"env": object()}, "env takes an id, a class"),
        ({"network": torch.nn.Linear(1, 1)}, "not an instance of Linear"),
        ({"algorithm": functools.partial(Dice)}, "takes a name or a class"),
        ({"loggers": [Dice()]}, "goes in `hooks`"),
        ({"env": {"id": "a:B", "args": {"table": np.eye(2)}}}, "env.args.table should hold only"),
        ({"source": Dice}, "Give this as env="),
    ],
)
def test_what_cannot_be_used_is_refused_before_anything_starts(settings, complaint):
    with pytest.raises(ConfigError, match=complaint):
        train(**settings)


def test_a_process_without_the_objects_is_told_how_to_give_them():
    with using(Objects()):
        with pytest.raises(ConfigError, match=r"load_run\(folder, network=.*network.type=my_mod"):
            given_object("python:Net", "network.type")
        with pytest.raises(ConfigError, match="put a class in a module"):
            check_allowed({"python"}, ["python"])


@pytest.mark.parametrize(
    ("setting", "then", "now", "is_allowed"),
    [
        ("env.id", "python:lambda", "mine:Room", True),
        ("env.id", "pettingzoo:python:Nim", "pettingzoo:mine:Nim", True),
        ("env.id", "Room-v0", "mine:Room-v0", True),
        ("env.id", "CartPole-v0", "CartPole-v1", False),
        ("env.id", "atari:Pong", "envpool:Pong", False),
        ("network.type", "python:Net", "python:lambda", True),
        ("network.type", "mine:Net", "mine:Other", False),
        ("algorithm.type", "python:Mine", "ppo", False),
    ],
)
def test_a_resume_accepts_another_name_only_for_the_users_own_code(setting, then, now, is_allowed):
    assert _may_be_renamed(setting, then, now) == is_allowed
