"""Run folders behind a URL. benchmarks/deployment/storage_trial.py has a real S3 server."""

import json
import shutil

import pytest
from support import ROOT

from headrace.api import load_policy
from headrace.core.errors import ConfigError, HeadraceError
from headrace.core.stopping import Stop
from headrace.runs.checkpoints import find_checkpoint
from headrace.runs.folder import checkpoints_in
from headrace.runs.mirror import Mirror, TakenOverError, mirrored
from headrace.runs.remote import Store, fetch, readable

SAMPLE = ROOT / "tests/formats/run-1-ppo"


class Killed(BaseException):
    pass


class Dying(Store):
    """It makes only so many more changes."""

    changes = 10**9

    def upload(self, source, name):
        self._count()
        super().upload(source, name)

    def delete(self, name):
        self._count()
        super().delete(name)

    def _count(self):
        self.changes -= 1
        if self.changes < 0:
            raise Killed


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return f"file://{tmp_path}/bucket/run"


def begin(store, folder):
    mirror = Mirror(store, folder)
    shutil.copytree(SAMPLE, folder, dirs_exist_ok=True, copy_function=shutil.copy)
    mirror.push()
    return mirror


def go_on(folder):
    """A newer checkpoint, and the older one pruned."""
    (old,) = checkpoints_in(folder)
    old.rename(old.with_name("000000008192"))
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 8192}\n')


def test_wherever_an_upload_is_cut_off_a_whole_checkpoint_and_its_metrics_are_there(url, tmp_path):
    newest = []
    for changes in range(13):
        store, folder, other = Dying(f"{url}{changes}"), tmp_path / "one", tmp_path / f"{changes}"
        mirror = begin(store, folder)
        go_on(folder)
        store.changes = changes
        try:
            mirror.push()
        except Killed:
            assert changes < 11
        fetch(store, other)
        assert all(len(list(path.iterdir())) == 5 for path in checkpoints_in(other))
        newest.append(int(find_checkpoint(other, "last").path.name))
        assert str(newest[-1]) in (other / "metrics.jsonl").read_text()
    assert newest == [4096] * 6 + [8192] * 7
    assert len(checkpoints_in(other)) == 1


def test_the_newest_learner_wins_and_the_other_writes_no_more(url, tmp_path):
    first = begin(Store(url), tmp_path / "first")
    second = Mirror(Store(url), tmp_path / "second")
    second.push()  # it has not begun, as when its settings are refused
    first.push()
    (tmp_path / "second/config.yaml").write_text("format: 1\n")
    second.push()
    go_on(tmp_path / "first")
    with pytest.raises(TakenOverError):
        first.push()
    assert [path.name for path in checkpoints_in(readable(url))] == ["000000004096"]


def test_what_could_not_be_uploaded_is_kept_and_goes_up_with_the_next_start(url, monkeypatch):
    with mirrored(url, Stop()) as folder:
        shutil.copytree(SAMPLE, folder, dirs_exist_ok=True)

    def fail_late():
        with monkeypatch.context() as patch, mirrored(url, Stop()) as folder:
            patch.setattr(Store, "upload", lambda *_: open("/no/such/place"))  # noqa: PTH123, SIM115
            (folder / "config.yaml").touch()
            go_on(folder)

    with pytest.raises(HeadraceError, match=f"The run is in {folder}"):
        fail_late()
    with mirrored(url, Stop()) as folder:
        (folder / "config.yaml").touch()
    assert [path.name for path in checkpoints_in(readable(url))] == ["000000008192"]


def test_a_place_that_holds_no_run_is_refused_and_left_alone(url, tmp_path):
    with pytest.raises(ConfigError, match="There is no run in"):
        readable(url)
    (tmp_path / "bucket/run").mkdir(parents=True)
    (tmp_path / "bucket/run/thesis.tex").touch()
    with pytest.raises(ConfigError, match="holds other files"), mirrored(url, Stop()):
        pass
    with pytest.raises(ConfigError, match="Cannot open"):
        readable("s4://bucket/run")


def test_a_run_is_resumed_and_read_through_its_url(url, headrace, tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "bucket/run")
    again = headrace("train", "cartpole", f"--out={url}")
    assert again.wait() == 2
    assert f"{url} already holds a run" in again.output
    check = ("learner", "--replay=127.0.0.1:1", f"--out={url}", "--resume-or-start", "--check")
    good, bad = headrace(*check), headrace(*check, "--set=network.hidden=7")
    assert (good.wait(), bad.wait()) == (0, 2)
    assert f"{url} was trained with network.hidden" in bad.output
    assert not (tmp_path / "bucket/run/owner").exists()

    run = headrace("train", "--resume", f"--out={url}", "--steps=6000")
    assert run.wait() == 0, run.output
    status = headrace("status", url, "--json")
    assert status.wait() == 0
    assert json.loads(status.output)["steps"] == 6144
    assert find_checkpoint(tmp_path / "bucket/run", "last").state.counters.steps == 6144
    assert not list(tmp_path.glob("bucket/run/live.json"))
    load_policy(url, checkpoint=6144)
