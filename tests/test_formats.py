"""Run folders as releases stored them. Each `expected.json` is what that release made of it."""

import json
import shutil

import numpy as np
import pytest
import torch
from rollouts import flat_weights, make_model, play, update
from support import ROOT, read_json_lines

from headrace.agents.local_inference import decode_weights
from headrace.api import load_policy
from headrace.core.stopping import Stop
from headrace.evaluation.episodes import Evaluation, evaluate
from headrace.experiment.checks import check_resumable
from headrace.experiment.resolution import resolve
from headrace.experiment.sources import gather
from headrace.runs.checkpoints import find_checkpoint

RUNS = ["run-1-ppo", "run-1-recurrent", "run-1-dqn", "run-2-sac"]
OF_AN_ALGORITHM = ["run-1-algorithm", "run-2-algorithm"]
OTHERS = ["run-1-impala", "run-1-bc", "run-2-ppg", "run-2-policies"]


@pytest.fixture(params=RUNS)
def folder(request, tmp_path):
    return shutil.copytree(ROOT / "tests/formats" / request.param, tmp_path / "run")


@pytest.mark.parametrize("folder", [*RUNS, *OF_AN_ALGORITHM, *OTHERS], indirect=True)
def test_a_stored_policy_takes_the_same_actions_and_evaluates_alike(folder):
    expected = json.loads((folder / "expected.json").read_text())
    policy = load_policy(
        folder,
        policy="scout" if len(find_checkpoint(folder, "last").state.spec.policies) > 1 else None,
    )
    actions = [policy.act(np.float32(seen)) for seen in expected["observations"]]
    np.testing.assert_allclose(np.ravel(actions), expected["actions"], atol=1e-5)
    wanted = Evaluation(folder, "last", 3, 1000, True, False, seed=0, video=None, changes={})
    assert evaluate(wanted, Stop())["returns"] == pytest.approx(expected["returns"], rel=0.02)


@pytest.mark.parametrize("folder", ["run-1-ppo"], indirect=True)
def test_a_stored_run_goes_on_with_its_wrappers_as_they_are_written(folder):
    assert not find_checkpoint(folder).state.spec.env.manage_wrappers
    wrapper = "env.wrappers=[gymnasium.wrappers:NormalizeObservation]"
    raw = gather(str(folder / "config.yaml"), {}, [wrapper])
    assert resolve(raw, folder)[1].normalized == ()
    assert resolve(raw)[1].normalized == ("observations",)


@pytest.mark.parametrize("folder", OF_AN_ALGORITHM, indirect=True)
def test_the_run_of_an_algorithm_goes_on_once_its_class_is_ported(folder, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/formats")
    experiment, spaces = resolve(gather(str(folder / "config.yaml"), {}, []), folder)
    job = experiment.job(spaces, folder, resume=True)
    check_resumable(job)
    stored = find_checkpoint(folder, "last")
    model = make_model(job)
    model.load({name: decode_weights(data) for name, data in stored.tensors.items()})
    if job.algorithm.like == "ppo":
        assert job.algorithm.max_ratio == 1.5
        assert (
            model.agent.offset
            == decode_weights(stored.tensors["algorithm"])["algorithm.offset"]
            != 0
        )
    before = flat_weights(model.policy)
    update(model, job, play(job.spec, model.policy, 1).trajectories, stored.state.counters)
    assert not torch.equal(flat_weights(model.policy), before)


@pytest.mark.parametrize("folder", ["run-1-dqn"], indirect=True)
@pytest.mark.slow
def test_a_resume_that_the_learner_refuses_changes_nothing(folder, headrace):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    before = contents()
    flags = ("--resume", "--out=run", "--set=learner.device=cuda")
    run = headrace("train", *flags)
    assert run.wait() == 2
    assert "torch sees no GPU" in run.output
    assert contents() == before


def test_a_stored_run_resumes(folder, headrace):
    before = find_checkpoint(folder, "last").state
    updates = before.counters.updates + 1
    run = headrace("train", "--resume", "--out=run", "--steps=1e6", f"--set=updates={updates}")
    assert run.wait() == 0, run.output
    after = find_checkpoint(folder, "last").state
    assert (
        json.loads((find_checkpoint(folder, "last").path / "state.json").read_text())["format"] == 2
    )
    later = {"optimizer": "adam", "muon_scale": after.algorithm["muon_scale"], "weight_decay": None}
    later |= {"td_loss": "huber", "advantage_floor": 0, "recency_exponent": 0, "base": None}
    # These act only with demonstrations, which no stored run has.
    later |= {key: after.algorithm.get(key) for key in ("imitation_weight", "imitation_steps")}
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
