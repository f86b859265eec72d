"""Run folders behind a URL. benchmarks/deployment/storage_trial.py has a real S3 server."""

import errno
import gc
import io
import json
import shutil
import threading

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from s3_server import S3Server
from support import ROOT

from headrace.api import load_policy
from headrace.core.errors import ConfigError, HeadraceError
from headrace.core.stopping import Stop
from headrace.runs.checkpoints import find_checkpoint
from headrace.runs.folder import checkpoints_in
from headrace.runs.mirror import Mirror, TakenOverError, mirrored
from headrace.runs.remote import Store, readable

SAMPLE = ROOT / "tests/formats/run-1-ppo"
S3 = "s3://bucket/run"


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return f"file://{tmp_path}/bucket/run"


def begin(store, folder):
    mirror = Mirror(store, folder)
    write_sample(folder)
    mirror.push()
    return mirror


def go_on(folder):
    """A newer checkpoint, and the older one pruned."""
    (old,) = checkpoints_in(folder)
    old.rename(old.with_name("000000008192"))
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 8192}\n')


@pytest.fixture
def s3(url, monkeypatch):
    monkeypatch.setattr("headrace.runs.mirror._RETRY_SECONDS", 0.05)
    with S3Server().running() as server:
        for name, value in server.variables.items():
            monkeypatch.setenv(name, value)
        yield server


def train_on(url, work, resume=False):
    """Stands in for a learner, which rewrites its settings before it does any work."""
    with mirrored(url, resume, Stop()) as folder:
        work(folder)
        (folder / "config.yaml").touch()
    return folder


def write_sample(folder):
    shutil.copytree(SAMPLE, folder, dirs_exist_ok=True, copy_function=shutil.copy)


def stored_steps(url):
    return [int(path.name) for path in checkpoints_in(readable(url))]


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


@pytest.mark.parametrize("has_reached_the_store", [False, True])
def test_what_could_not_be_uploaded_goes_up_with_a_resume(has_reached_the_store, s3, monkeypatch):
    monkeypatch.setattr("headrace.runs.mirror._REFUSED_SECONDS", 0.3)
    if has_reached_the_store:
        train_on(S3, write_sample)

    def lose_the_keys(folder):
        s3.before = lambda *_: 403
        write_sample(folder)
        go_on(folder)

    with pytest.raises(HeadraceError, match=r"The run is in .*train/s3/bucket/run\. --resume"):
        train_on(S3, lose_the_keys, resume=has_reached_the_store)
    s3.before = lambda *_: None
    train_on(S3, lambda _: None, resume=True)
    assert stored_steps(S3) == [8192]


def test_the_last_upload_is_tried_again_and_begins_with_the_checkpoint(s3):
    failures = [400] * 5

    def end_in_an_outage(folder):
        s3.before = lambda *_: failures.pop() if failures else None
        write_sample(folder)

    train_on(S3, end_in_an_outage)
    assert not failures
    assert stored_steps(S3) == [4096]
    sums = s3.written.index("run/checkpoints/000000004096/SHA256SUMS")
    assert s3.written.index("run/config.yaml") < sums < s3.written.index("run/metrics.jsonl")


@pytest.mark.parametrize("hangs_at", ["run/owner", "run/config.yaml"])
def test_a_second_signal_gives_the_last_upload_up_and_it_writes_no_more(hangs_at, s3):
    stop, may_answer = Stop(), threading.Event()

    def hang(method, key, query):
        if key == hangs_at:
            stop.hurry()
            may_answer.wait(60)

    def end_while_the_store_hangs():
        with mirrored(S3, False, stop) as folder:
            s3.before = hang
            write_sample(folder)

    with pytest.raises(HeadraceError, match="a second signal cut it short"):
        end_while_the_store_hangs()
    *_, upload = (thread for thread in threading.enumerate() if thread.name == "last-upload")
    s3.written.clear()
    may_answer.set()
    upload.join(60)
    assert set(s3.written) <= {hangs_at} - {"run/owner"}  # only the request that was on its way
    assert (Store(S3).local_copy("train") / "owner").exists()
    train_on(S3, lambda _: None, resume=True)
    assert stored_steps(S3) == [4096]


def test_a_resume_leaves_the_users_objects_and_a_run_below_it_alone(s3):
    train_on(S3, write_sample)
    train_on(f"{S3}/finetune", write_sample)
    names = ("policy.onnx", "notes.md", "dataset/data/main.hdf5", "checkpoints/000000004096/a.onnx")
    s3.objects |= {f"run/{name}": b"precious" for name in names}
    train_on(S3, go_on, resume=True)
    s3.objects["run/notes.md"] = b"edited"
    s3.objects["run/config.yaml"] += b"# my comment\n"
    others = {k: v for k, v in s3.objects.items() if k.startswith("run/finetune/")}
    s3.written.clear()
    train_on(S3, lambda _: None, resume=True)
    assert [s3.objects[f"run/{name}"] for name in names] == [
        b"precious",
        b"edited",
        *[b"precious"] * 2,
    ]
    assert s3.objects["run/config.yaml"].endswith(b"# my comment\n")
    assert len(others) > 5
    assert others.items() <= s3.objects.items()
    assert not [key for key in s3.written if "finetune" in key]
    assert stored_steps(S3) == [8192]


def test_a_new_run_in_an_emptied_place_sets_the_old_copy_aside(s3):
    folder = train_on(S3, write_sample)
    s3.objects.clear()
    with mirrored(S3, False, Stop()):
        assert not checkpoints_in(folder)
    assert find_checkpoint(folder.with_name("run.earlier"), "last").state.counters.steps == 4096


def test_a_damaged_copy_is_mended_from_the_store(s3):
    folder = train_on(S3, write_sample)
    (folder / "checkpoints/000000004096/policy.safetensors").write_text("damaged")
    train_on(S3, lambda folder: find_checkpoint(folder, "last"), resume=True)


def test_an_upload_that_breaks_off_leaves_the_old_object(s3):
    s3.objects["run/metrics.jsonl"] = b"old"
    failures = [400]
    s3.before = lambda _, __, query: query.get("partNumber") == "2" and failures and failures.pop()
    with pytest.raises(OSError, match="InvalidRequest"):
        Store(S3).upload(io.BytesIO(bytes(16 << 20)), "metrics.jsonl")
    gc.collect()
    assert s3.objects == {"run/metrics.jsonl": b"old"}
    assert not s3.parts


def test_a_live_run_is_read_while_its_files_are_replaced_and_pruned(s3):
    train_on(S3, write_sample)

    def move_on(method, key, _):
        if method == "GET" and key.endswith("metrics.jsonl"):
            s3.objects[key] += b'{"steps": 8192}\n'
        if key.endswith("4096/optimizer.safetensors"):
            s3.objects = {k.replace("4096", "8192"): v for k, v in s3.objects.items()}

    s3.before = move_on
    folder = readable(S3)
    assert find_checkpoint(folder, "last").path.name == "000000008192"
    assert (folder / "metrics.jsonl").read_text().endswith('{"steps": 8192}\n')


def test_reading_a_run_keeps_what_the_user_wrote_into_its_copy(url):
    train_on(url, write_sample)
    mine = [readable(url) / name for name in ("policy.onnx", "checkpoints/000000004096/a.onnx")]
    for path in mine:
        path.write_text("precious")
    train_on(url, go_on, resume=True)
    assert find_checkpoint(readable(url), "last").path.name == "000000008192"
    assert [path.read_text() for path in mine] == ["precious"] * 2


def test_a_store_with_real_folders_and_a_password_is_used_without_showing_it(url, tmp_path):
    class LikeSftp(LocalFileSystem):
        protocol = "likesftp"
        root_marker = ""

        @classmethod
        def _strip_protocol(cls, path):
            return str(path).rpartition("@host")[2]

        def cat_file(self, path):
            if not self.exists(path):  # as SMB's library says it
                raise type("OwnError", (OSError,), {})(errno.ENOENT, "No such file")
            return super().cat_file(path)

    fsspec.register_implementation("likesftp", LikeSftp, clobber=True)
    place = f"likesftp://me:made-up-secret@host{tmp_path}/server/run"
    folder = train_on(place, write_sample)
    assert find_checkpoint(tmp_path / "server/run", "last").state.counters.steps == 4096
    assert "made-up-secret" not in f"{folder} {readable(place)} {Store(place).url}"


def test_a_place_that_holds_no_run_is_refused_and_left_alone(url, tmp_path):
    with pytest.raises(ConfigError, match="There is no run in"):
        readable(url)
    (tmp_path / "bucket/run").mkdir(parents=True)
    (tmp_path / "bucket/run/thesis.tex").touch()
    with pytest.raises(ConfigError, match="holds other files"), mirrored(url, False, Stop()):
        pass
    with pytest.raises(ConfigError, match="Cannot open"):
        readable("s4://bucket/run")


@pytest.mark.slow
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
