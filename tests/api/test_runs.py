import json
import sys

import gymnasium
import numpy as np
import pytest
from support import ROOT
from torch import nn
from toy_games import Nim

from headrace.agents.config import Schedule
from headrace.api import ConfigError, load_policy, sweep, train
from headrace.api.extension import settings_for_more
from headrace.experiment.config import read_loosely
from headrace.runs.checkpoints import find_checkpoint

SMALL = {"actor": {"envs": 4, "unroll": 8}, "algorithm.batch_steps": 64}
SMALL |= {"algorithm.minibatch_steps": 64}


@pytest.fixture(autouse=True)
def _away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Pays(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {}

    def step(self, action):
        return np.zeros(2, np.float32), self.pay, True, False, {}


class Net(nn.Linear):
    def __init__(self, shapes, size=4):
        super().__init__(shapes["observation"][0], size)

    def forward(self, inputs):
        return super().forward(inputs["observation"])


def extended(schedules, done, more, **stored):
    state = find_checkpoint(ROOT / "tests/formats/run-1", "last").state
    state.counters.steps = done
    state.algorithm.update(schedules)
    changes = settings_for_more(read_loosely(stored), state, more)
    assert changes["steps"] == done + more
    assert changes["updates"] is changes["target_return"] is None
    rescheduled = [Schedule(**changes[f"algorithm.{name}"]) for name in schedules]
    return [[one.at(steps, done + more) for steps in (done, done + more)] for one in rescheduled]


def test_more_training_restarts_a_faded_learning_rate_and_not_exploration():
    fading = {"start": 1.0, "end": 0.0, "steps": None}
    schedules = {"learning_rate": fading, "entropy": fading}
    assert extended(schedules, 1000, 10, steps=1000) == [[1, 0], [0, 0]]
    # A run that reached its target early is still in the middle of both.
    assert extended(schedules, 250, 250, steps=1000, target_return=1) == [[0.75, 0.5]] * 2
    floor = {"learning_rate": {"start": 1.0, "end": 0.25, "steps": 100}}
    assert extended(floor, 1000, 10, steps=1000) == [[0.25, 0.25]]


@pytest.mark.slow
@pytest.mark.processes
def test_runs_keep_their_own_objects_though_they_have_the_same_names():
    runs = []
    for pay, size in ((1, 3), (2, 5)):
        objects = {"env": lambda: Pays(pay), "network": lambda shapes: Net(shapes, size)}  # noqa: B023
        runs.append(train(None, SMALL, **objects, updates=2))
    assert [run.evaluate(2).mean_return for run in runs] == [1, 2]
    for run in runs:
        assert load_policy(run.folder).act(np.zeros(2)) in (0, 1)
    longer = runs[0].train_more(128)
    assert (longer.steps, longer.mean_return) == (runs[0].steps + 128, 1)
    assert longer.evaluate(2, env=Pays(7)).returns == (7, 7)
    with pytest.raises(ConfigError, match="not the one that was trained"):
        load_policy(runs[0].folder, network=lambda shapes: Net(shapes, 9))


SCRIPT = """
import json, multiprocessing, sys
import gymnasium, numpy as np, torch
from headrace.api import *
from headrace.api.agent import Ppo, PpoConfig

def act(policy):
    return int(policy.act(np.ones(4)))

if __name__ == "__main__":  # so that a spawned process cannot find them by name
    class Net(torch.nn.Linear):
        def __init__(self, shapes):
            super().__init__(4, 8)
        def forward(self, inputs):
            return super().forward(inputs["observation"])

    class Config(PpoConfig):
        mark: float = 1.0

    class Marked(Ppo):
        config_type = Config
        def loss(self, prediction, targets, context):
            terms = super().loss(prediction, targets, context)
            return terms | {"mark": torch.full_like(terms["loss"], self.config.mark)}

    class Logger:
        def __init__(self, folder):
            self.path = folder / "seen"
        def after_update(self, metrics):
            self.path.write_text(str(metrics["updates"]))

    short = lambda env: gymnasium.wrappers.TimeLimit(env, 5)
    env = {"id": gymnasium.make("CartPole-v1"), "wrappers": [short]}
    if sys.argv[1] == "first":
        algorithm = {"type": Marked, "mark": 3}
        run = train(env=env, network=Net, algorithm=algorithm, loggers=Logger, updates=2, out="run")
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.apply(act, [run.policy()]) == act(run.policy())
    else:
        try:
            load_policy("run")
        except ConfigError as error:
            print(error)
        env["id"] = lambda: gymnasium.make("CartPole-v1")
        run = load_run("run", env=env, network=Net, algorithm=Marked, loggers=Logger)
        assert run.export_onnx("policy.onnx").exists()
        run = run.train_more(1)
    print(json.dumps([run.evaluate(3).returns, run.metrics[-1]["mark"], len(run.metrics)]))
"""


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_scripts_objects_train_and_a_later_process_gives_them_again(launch, headrace, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    for stage, updates in (("first", 2), ("later", 3)):
        script = launch(sys.executable, "script.py", stage)
        assert script.wait(190) == 0, script.output
        assert json.loads(script.output.splitlines()[-1]) == [[5] * 3, 3, updates]
        assert (tmp_path / "run/seen").read_text() == str(updates)
    assert "give it again: load_run(folder, network=...)" in script.output
    command = headrace("eval", "run")
    assert command.wait() == 2
    assert "was given from Python" in command.output


@pytest.mark.slow
@pytest.mark.processes
def test_a_game_from_a_function_is_evaluated_against_another_run():
    run = train(None, SMALL, env=lambda: Nim(), network=lambda shapes: Net(shapes), updates=2)
    result = run.evaluate(6, against=run)
    assert result.wins == result.losses == 3
    assert run.evaluate(6).sides.keys() == {"0", "1"}


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.timeout(300)
def test_a_sweep_over_objects_ranks_them_and_resumes_only_when_asked():
    envs = [lambda: Pays(1), lambda: Pays(2)]
    options = {"grid": {"env": envs}, "seeds": 1, "updates": 2, "out": "sweep"}
    found = sweep(None, SMALL, **options)
    assert [(result.settings["env"], result.score) for result in found.results] == [
        (envs[1], 2),
        (envs[0], 1),
    ]
    assert found.best.runs[0].evaluate(1).mean_return == 2
    assert "python:lambda_2" in found._repr_html_()
    with pytest.raises(ConfigError, match="already holds a sweep"):
        sweep(None, SMALL, **options)
    assert sweep(None, SMALL, **options, resume=True) == found
