"""Run folders as releases stored them. Each `expected.json` is what that release made of it."""

import json
import shutil

import numpy as np
import pytest
from support import ROOT, read_json_lines

from headrace.api import load_policy
from headrace.core.stopping import Stop
from headrace.evaluation.episodes import Evaluation, evaluate
from headrace.experiment.resolution import resolve
from headrace.experiment.sources import gather
from headrace.runs.checkpoints import find_checkpoint

RUNS = ["run-1-ppo", "run-1-recurrent", "run-1-dqn", "run-2-sac"]


@pytest.fixture(params=RUNS)
def folder(request, tmp_path):
    return shutil.copytree(ROOT / "tests/formats" / request.param, tmp_path / "run")


def test_a_stored_policy_takes_the_same_actions(folder):
    expected = json.loads((folder / "expected.json").read_text())
    policy = load_policy(folder)
    actions = [policy.act(np.float32(seen)) for seen in expected["observations"]]
    np.testing.assert_allclose(np.ravel(actions), expected["actions"], atol=1e-5)


@pytest.mark.parametrize("folder", ["run-1-dqn"], indirect=True)
def test_a_resume_that_the_learner_refuses_changes_nothing(folder, headrace):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    before = contents()
    flags = ("--resume", "--out=run", "--set=learner.device=cuda")
    run = headrace("train", *flags)
    assert run.wait() == 2
    assert "torch sees no GPU" in run.output
    assert contents() == before


def test_a_stored_run_evaluates_alike_and_resumes(folder, headrace):
    expected = json.loads((folder / "expected.json").read_text())
    before = find_checkpoint(folder, "last").state
    wanted = Evaluation(folder, "last", 3, 1000, True, False, seed=0, video=None, changes={})
    assert evaluate(wanted, Stop())["returns"] == pytest.approx(expected["returns"], rel=0.02)

    updates = before.counters.updates + 1
    run = headrace("train", "--resume", "--out=run", "--steps=1e6", f"--set=updates={updates}")
    assert run.wait() == 0, run.output
    after = find_checkpoint(folder, "last").state
    assert (
        json.loads((find_checkpoint(folder, "last").path / "state.json").read_text())["format"] == 2
    )
    later = {"optimizer": "adam", "muon_scale": after.algorithm["muon_scale"], "weight_decay": None}
    later |= {"td_loss": "huber", "advantage_floor": 0}
    assert after.algorithm == {key: (later | before.algorithm)[key] for key in after.algorithm}
    assert (after.spec.network, after.counters.updates) == (before.spec.network, updates)
    *_, earlier, last = read_json_lines(folder / "metrics.jsonl")
    assert (earlier["updates"], last["updates"]) == (updates - 1, updates)
    if before.spec.plan.is_replayed:  # only the stored buffer has trajectories that old
        assert 3 < last["policy_lag"] <= updates + 1


@pytest.mark.parametrize("folder", RUNS[:3], indirect=True)
def test_a_stored_run_that_is_resumed_with_settings_named_anew_keeps_its_defaults(folder):
    """As a deployment does, whose file sets only what its owner chose."""
    stored = resolve(gather(str(folder / "config.yaml"), {}, []))[0]
    named = {"env": stored.env.model_dump(), "algorithm": {"type": stored.algorithm.type}}
    resumed = resolve(named, folder)[0]
    assert (resumed.algorithm, resumed.network) == (stored.algorithm, stored.network)
    assert resolve(named)[0].algorithm != stored.algorithm
