"""A run folder after people and disks have been at it."""

import json
import resource
import shutil
import tracemalloc
from dataclasses import replace

import imageio.v3
import numpy as np
import pytest
from support import ROOT

from headrace.cli.status import show_ended
from headrace.core.errors import ConfigError
from headrace.core.files import append_line, write_atomically
from headrace.evaluation.video import open_video
from headrace.experiment.resolution import resolve
from headrace.experiment.sources import gather
from headrace.launch.folders import claim_run_folder, record_settings
from headrace.runs.checkpoints import (
    best_first,
    prune,
    read_checkpoint,
    restore_newest,
    write_checkpoint,
)
from headrace.runs.folder import (
    append_score,
    checkpoints_in,
    remove_run_files,
    set_aside_undone,
)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "tests/formats/run-1-ppo", tmp_path / "run")


def row(steps, updates):
    return json.dumps({"steps": steps, "updates": updates}).encode()


def test_stray_lines_cost_no_whole_row(tmp_path):
    kept = [b"\xef\xbb\xbf" + row(1, 1), row(2, 2) + b"\r", row(5, 3), row(5, 4)]
    stray = [b"# mine", b"", b'{"st\xffeps": 1}', b"[1]", b'{"steps": null}', b"[" * 9999]
    undone = [row(5, 5), row(6, 6)]
    lines = [kept[0], *stray[:3], *kept[1:3], *stray[3:], *undone, kept[3]]
    (tmp_path / "metrics.jsonl").write_bytes(b"\n".join(lines))
    set_aside_undone(tmp_path, steps=5, updates=4)
    assert (tmp_path / "metrics.jsonl").read_bytes() == b"\n".join([*kept, b""])
    assert (tmp_path / "metrics-undone.jsonl").read_bytes() == b"\n".join([*stray, *undone, b""])


def test_a_long_history_is_never_held_in_memory(tmp_path):
    line = row(1, 1) + b" " * 10_000 + b"\n"
    (tmp_path / "metrics.jsonl").write_bytes(line * 2000 + b"\0" * 20_000_000)
    tracemalloc.start()
    set_aside_undone(tmp_path, steps=1, updates=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6
    assert (tmp_path / "metrics.jsonl").stat().st_size == len(line) * 2000


def test_comments_in_the_config_outlast_a_change_of_settings(folder):
    config = folder / "config.yaml"
    config.write_text("# my baseline\n" + config.read_text().replace("seed: 1", "seed: 1 # lucky"))
    experiment, spaces = resolve(gather(str(config), {"steps": 9000}, []), folder)
    with claim_run_folder(folder, experiment, spaces, resume=True):
        record_settings(folder, experiment)
    assert config.read_text().startswith("# my baseline\n")
    assert "# lucky" in config.read_text()
    assert resolve(gather(str(config), {}, []))[0] == experiment


def test_a_score_counts_only_for_the_stage_that_earned_it(folder):
    counters = restore_newest(folder).state.counters
    for stage, scored in ((1, []), (0, list(folder.glob("checkpoints/*")))):
        append_score(
            folder / "evaluations.jsonl", replace(counters, stage=stage), {"mean_return": 1}
        )
        assert best_first(folder, only_scored=True) == scored


@pytest.mark.parametrize("reason", ["reached the limit of 5 steps", "SIGTERM", "failed: no disk"])
def test_only_a_run_that_came_to_its_end_has_finished(folder, reason, capsys):
    """The summary is as a release stored it, with no `outcome`."""
    stored = json.loads((folder / "summary.json").read_text())
    (folder / "summary.json").write_text(json.dumps(stored | {"reason": reason}))
    show_ended(folder, as_json=True)
    assert json.loads(capsys.readouterr().out)["finished"] == reason.startswith("reached")


def test_a_damaged_config_is_set_aside(folder):
    experiment = resolve(gather(str(folder / "config.yaml"), {}, []))[0]
    for notes in ("{ # my notes", "{ # more notes"):
        (folder / "config.yaml").write_text(notes)
        record_settings(folder, experiment)
    assert (folder / "config.yaml.damaged").read_text() == "{ # my notes"
    assert (folder / "config.yaml.damaged-2").read_text() == "{ # more notes"
    assert (folder / "config.yaml").read_text() == experiment.to_yaml()


def test_a_new_folder_is_removed_if_the_run_is_refused(tmp_path):
    resolved = resolve(gather("cartpole", {}, []))
    with pytest.raises(ConfigError), claim_run_folder(tmp_path / "new", *resolved, resume=False):
        raise ConfigError
    assert not list(tmp_path.iterdir())


def test_stray_files_and_other_line_ends_spoil_no_checkpoint(folder):
    (sums,) = folder.glob("checkpoints/*/SHA256SUMS")
    sums.write_bytes(b"# checked\r\n" + sums.read_bytes().replace(b"\n", b"\r\n"))
    (folder / "checkpoints/999999999999").touch()
    assert restore_newest(folder).path == sums.parent


@pytest.mark.parametrize("what", ["checkpoint", "file", "line"])
def test_a_failed_write_names_its_path_and_leaves_no_part(folder, what):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    (saved,) = folder.glob("checkpoints/*")
    checkpoint, before = read_checkpoint(saved), contents()
    path, write = {
        "checkpoint": (saved, lambda _: write_checkpoint(checkpoint)),
        "file": (folder / "summary.json", lambda path: write_atomically(path, "x" * 5000)),
        "line": (folder / "summary.json", lambda path: append_line(path, "x" * 5000)),
    }[what]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as caught:
            write(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(path) in str(caught.value)
    assert contents() == before


@pytest.mark.parametrize(
    "name",
    [
        *("summary.json", "evaluations.jsonl", "metrics.jsonl", "live.json", "config.yaml"),
        *("snapshots/0000000001.snapshot", "videos/000000002048.mp4", "mlflow-run-id"),
    ],
)
@pytest.mark.parametrize("may_start_over", [False, True])
def test_a_folder_is_refused_if_a_run_would_write_over_a_file_in_it(name, may_start_over, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("format: 2\nsteps: 7\n")
    resolved = resolve(gather("cartpole", {}, []))
    claim = claim_run_folder(tmp_path, *resolved, False, may_start_over)
    with pytest.raises(ConfigError, match=f"{name} would be overwritten"), claim:
        pass


def test_a_run_may_begin_beside_other_files_and_from_a_copy_of_its_settings(tmp_path):
    resolved = resolve(gather("cartpole", {}, []))
    (tmp_path / "config.yaml").write_text(resolved[0].to_yaml())
    (tmp_path / "lost+found").mkdir()
    (tmp_path / "train.log").touch()
    with claim_run_folder(tmp_path, *resolved, resume=False) as job:
        assert job.folder == tmp_path


def test_starting_over_removes_only_the_runs_own_files(folder):
    shutil.rmtree(folder / "checkpoints")
    (folder / "notes.md").touch()
    remove_run_files(folder)
    assert {path.name for path in folder.iterdir()} == {"notes.md", "expected.json"}


def test_a_folder_that_only_looks_like_a_checkpoint_costs_no_real_one(folder):
    (real,) = checkpoints_in(folder)
    (folder / "checkpoints/999999999999").mkdir()
    prune(folder, keep=1)
    assert checkpoints_in(folder)[0] == real


def test_a_file_that_is_replaced_keeps_its_permissions(folder):
    (folder / "config.yaml").chmod(0o600)
    write_atomically(folder / "config.yaml", "new")
    assert (folder / "config.yaml").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["episode.gif", "episode.mp4"])
def test_a_video_replaces_an_earlier_one_only_once_it_is_whole(name, tmp_path):
    def film(frames):
        with open_video(tmp_path / name) as video:
            for frame in frames:
                video.add(np.full((64, 64, 3), 255 // frame, np.uint8))

    film([1, 2, 3])
    earlier = (tmp_path / name).read_bytes()
    assert len(imageio.v3.imread(tmp_path / name, plugin="pyav")) == 3
    with pytest.raises(ZeroDivisionError):
        film([4, 0])
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [(name, earlier)]
