"""Passwords and tokens reach the code that needs them, and no file that is passed around."""

import json
import shutil

import pytest
from support import ROOT

from headrace.core.credentials import SECRETS, hide, mask, mask_message, reveal
from headrace.core.errors import ConfigError
from headrace.experiment.resolution import resolve
from headrace.experiment.sources import gather
from headrace.launch.folders import record_settings
from headrace.launch.sweep import claim_sweep_folder, make_plan
from headrace.launch.sweep_runner import name_for
from headrace.runs.checkpoints import find_checkpoint, write_checkpoint
from headrace.runs.folder import flat_settings
from headrace.runs.report import write_report
from headrace.runs.sweeps import SweepRun, note_run, read_sweep_runs

URL = "https://me:made-up-secret@tracker.invalid"
LOGGERS = f"loggers=[{{type: mlflow, args: {{tracking_uri: '{URL}'}}}}]"


def holders(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    found = (path for path in files if b"made-up-secret" in path.read_bytes())
    return {path.name: path.stat().st_mode & 0o777 for path in found}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "tests/formats/run-1-ppo", tmp_path / "run")


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [
        ("uri", "postgresql://me:p@ss/w#rd@db:5432/x", "postgresql://me:***@db:5432/x"),
        ("uri", "redis://:hunter2@cache", "redis://:***@cache"),
        ("uri", "https://abc123@host/x", "https://***@host/x"),
        ("uri", "https://host/x?sv=1&sig=abc%3D&a=b", "https://host/x?sv=1&sig=***&a=b"),
        ("dsn", "host=db password=hunter2 user=me", "host=db password=*** user=me"),
        ("password", 1234, "***"),
        ("headers", {"Authorization": "Bearer a b"}, {"Authorization": "***"}),
        ("settings", [{"apiKey": "0123456789abcdef"}], [{"apiKey": "***"}]),
        ("hf_token", "hf_0123456789", "***"),
    ],
)
def test_a_secret_is_masked_for_show_and_comes_back_from_storage(key, value, shown, tmp_path):
    assert mask({key: value}) == {key: shown}
    hidden = hide({key: value}, tmp_path)
    assert hidden != {key: value}
    assert mask(hidden) == {key: shown}
    assert hide(hidden, tmp_path) == hide({key: value}, tmp_path) == hidden
    assert reveal(json.loads(json.dumps(hidden)), tmp_path) == {key: value}


def test_what_only_resembles_a_secret_stays(tmp_path):
    settings = {
        **{"token": "X", "pad_token": "<|endoftext|>", "observation_key": "achieved_goal"},
        **{"secret": 42, "use_password": True, "page": "http://host:8080/users/@me"},
        **{"store": "sftp://me@host/runs", "env": "procgen:starpilot", "max_tokens": 12345678},
    }
    assert mask(settings) == hide(settings, tmp_path) == settings
    assert not list(tmp_path.iterdir())


def test_an_error_that_quotes_a_secret_is_masked():
    args = {"api_key": "0123456789abcdef"}
    assert mask_message(f"0123456789abcdef is wrong at {URL}", args) == (
        "*** is wrong at https://me:***@tracker.invalid"
    )


def test_a_loggers_password_is_in_one_private_file_and_a_resume_gets_it(folder):
    config = str(folder / "config.yaml")
    experiment = resolve(gather(config, {}, [LOGGERS]), folder)[0]
    record_settings(folder, experiment)
    write_report([folder])
    assert holders(folder) == {SECRETS: 0o600}
    assert "me:***@tracker" in flat_settings(folder)["loggers"]
    assert resolve(gather(config, {}, []), folder)[0] == experiment

    (folder / SECRETS).unlink()
    with pytest.raises(ConfigError, match=r"loggers\.args\.tracking_uri holds a password"):
        resolve(gather(config, {}, []), folder)
    assert resolve(gather(config, {}, [LOGGERS]), folder)[0] == experiment


def test_the_report_of_a_run_that_stored_its_password_leaves_it_out(folder):
    with (folder / "config.yaml").open("a") as config:
        config.write(LOGGERS.replace("=", ": "))
    (folder / "warnings.jsonl").write_text(json.dumps({"message": f"Cannot reach {URL}"}))
    assert "me:***@tracker" in write_report([folder]).read_text()
    assert "report.html" not in holders(folder)


def test_a_checkpoint_does_not_hold_the_environments_password(folder):
    checkpoint = find_checkpoint(folder, "last")
    spec = checkpoint.state.spec
    spec = spec.model_copy(update={"env": spec.env.model_copy(update={"args": {"server": URL}})})
    write_checkpoint(checkpoint._replace(state=checkpoint.state.model_copy(update={"spec": spec})))
    assert holders(folder) == {SECRETS: 0o600}
    assert find_checkpoint(folder, "last").state.spec == spec


def test_a_sweep_keeps_secrets_out_of_its_files_and_its_folders_names(tmp_path):
    settings = gather("cartpole", {}, [LOGGERS])
    plan = make_plan(tmp_path, settings, 1, [f"env.args.server='{URL}'"], [], None)
    changes = {"env.args.server": URL}
    run = SweepRun(name=name_for(changes, 1), changes=changes, seed=1)
    with claim_sweep_folder(tmp_path, plan):
        note_run(tmp_path, run)
    write_report([tmp_path])
    assert holders(tmp_path) == {SECRETS: 0o600}
    assert make_plan(tmp_path, {}, None, [], [], None) == plan
    assert read_sweep_runs(tmp_path) == {run.name: run}
    assert gather(str(tmp_path / "settings.yaml"), {}, []) == settings
