"""Kills a writer with SIGKILL at each of its file operations in turn, and checks what is left.

Run as `python killed_writer.py SCENE SEED`. It prints the number of kills. It is a program of its
own because it forks, which a process that has used gRPC or torch cannot.
"""

import io
import itertools
import json
import logging
import os
import random
import shutil
import signal
import sys
import threading
from dataclasses import replace
from pathlib import Path

from headrace.runs.checkpoints import (
    Checkpoint,
    find_checkpoint,
    path_for,
    prune,
    read_checkpoint,
    restore_newest,
    write_checkpoint,
)
from headrace.runs.folder import checkpoints_in, read_rows, set_aside_undone
from headrace.runs.mirror import Mirror
from headrace.runs.remote import Store, fetch, whole_checkpoints

SAMPLE = Path(__file__).parent / "formats/run-1-ppo"
TEMPLATE = read_checkpoint(checkpoints_in(SAMPLE)[0])
FOREIGN = (
    *("notes.md", "config.yaml.damaged", "checkpoints/partial/model.pt", "checkpoints/mine.pt"),
    *("snapshots/mine.bin", "finetune/config.yaml", "finetune/checkpoints/000000000001/state.json"),
)
OPERATIONS = {"open", "mkdir", "rename", "replace", "unlink", "remove", "rmdir", "fsync", "chmod"}
RUN, BUCKET, COPY = Path("run"), Path("bucket"), Path("copy")
SEED = int(sys.argv[2])
os.fsync = os.fstat  # what a killed process has written stays without it


def weights(updates):
    return random.Random(f"{SEED} {updates}").randbytes(random.Random(SEED).randrange(100, 9000))


def save(folder, steps, updates):
    counters = replace(TEMPLATE.state.counters, steps=steps, updates=updates)
    with (folder / "metrics.jsonl").open("a") as file:
        print(json.dumps({"steps": steps, "updates": updates}), file=file)
    state = TEMPLATE.state.model_copy(update={"counters": counters})
    tensors = dict.fromkeys(TEMPLATE.tensors, weights(updates))
    write_checkpoint(Checkpoint(path_for(folder, steps), state, tensors))


def begin(folder):
    folder.mkdir(exist_ok=True)
    shutil.copy(SAMPLE / "config.yaml", folder)
    save(folder, 10, 1)
    save(folder, 20, 2)


def add_foreign(folder, *more):
    for name in (*FOREIGN, *more):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"precious {name}")


def check_foreign(folder):
    for name in FOREIGN:
        assert (folder / name).read_text() == f"precious {name}", name


def newest(folder):
    """Returns the updates of the newest checkpoint. Every checkpoint must open, with its bytes."""
    for path in checkpoints_in(folder):
        checkpoint = read_checkpoint(path)
        assert checkpoint.tensors["policy"] == weights(checkpoint.state.counters.updates)
    return find_checkpoint(folder, "last").state.counters.updates


def store():
    return Store(f"file://{BUCKET.absolute()}")


def newest_in_store():
    """Reads it as a machine with no copy does."""
    shutil.rmtree("elsewhere", ignore_errors=True)
    fetch(store(), elsewhere := Path("elsewhere"))
    updates = newest(elsewhere)
    assert updates in [row["updates"] for row in read_rows(elsewhere / "metrics.jsonl")]
    return updates


def resume_with_store(arm=lambda: None):
    arm()
    mirror = Mirror(store(), COPY, resume=True)
    restore_newest(COPY)
    os.utime(COPY / "config.yaml", (1, random.randrange(1, 1 << 30)))  # as the learner rewrites it
    mirror.push(is_last=True)


class Saving:
    """A save at new steps or, as off-policy updates bring about, at the same."""

    exported = "checkpoints/000000000020/policy.onnx"

    def __init__(self, steps):
        self.steps = steps

    def prepare(self):
        begin(RUN)
        add_foreign(RUN, self.exported)

    def act(self, arm):
        arm()
        save(RUN, self.steps, 3)

    def check(self, has_finished):
        assert newest(RUN) in ((3,) if has_finished else (2, 3))
        assert newest(RUN) == restore_newest(RUN).state.counters.updates
        save(RUN, self.steps, 4)
        prune(RUN, keep=1)
        assert newest(RUN) == 4
        assert (RUN / self.exported).exists()
        assert not list(RUN.glob("checkpoints/partial-*"))
        check_foreign(RUN)


class Pruning:
    def prepare(self):
        begin(RUN)
        save(RUN, 30, 3)
        add_foreign(RUN)

    def act(self, arm):
        arm()
        prune(RUN, keep=1)

    def check(self, has_finished):
        assert newest(RUN) == 3
        assert len(checkpoints_in(RUN)) == 1 or not has_finished
        check_foreign(RUN)


class Resuming:
    """From an interrupted replacement, with a damaged newer checkpoint and rows to undo."""

    def prepare(self):
        begin(RUN)
        save(RUN, 30, 3)
        (path_for(RUN, 30) / "policy.safetensors").write_text("damaged")
        path_for(RUN, 20).rename(RUN / "checkpoints/replaced")
        add_foreign(RUN, "checkpoints/000000000030.damaged/state.json")

    def act(self, arm):
        arm()
        restore_newest(RUN)
        set_aside_undone(RUN, steps=20, updates=2)

    def check(self, has_finished):
        assert find_checkpoint(RUN, "last").tensors["policy"] == weights(2)
        self.act(lambda: None)
        assert newest(RUN) == 2
        assert [row["updates"] for row in read_rows(RUN / "metrics.jsonl")] == [1, 2]
        assert {row["updates"] for row in read_rows(RUN / "metrics-undone.jsonl")} == {3}
        assert len(list(RUN.glob("checkpoints/*.damaged*"))) == 2
        check_foreign(RUN)


class Uploading:
    def __init__(self, steps):
        self.steps = steps

    def prepare(self):
        mirror = Mirror(store(), COPY)
        begin(COPY)
        mirror.push(is_last=True)
        add_foreign(BUCKET)

    def act(self, arm):
        mirror = Mirror(store(), COPY, resume=True)
        os.utime(COPY / "config.yaml", (1, 1))
        mirror.push()
        save(COPY, self.steps, 3)
        prune(COPY, keep=1)
        arm()
        mirror.push()

    def check(self, has_finished):
        assert newest_in_store() in ((3,) if has_finished else (2, 3))
        resume_with_store()
        assert newest_in_store() == 3
        assert whole_checkpoints(store().names()) == [f"checkpoints/{self.steps:012}"]
        check_foreign(BUCKET)


class ResumingFromTheOnlyCopy:
    """The store was out of reach for the whole run, and has nothing."""

    def prepare(self):
        begin(COPY)
        add_foreign(COPY)

    act = staticmethod(resume_with_store)

    def check(self, has_finished):
        assert newest(COPY) == 2
        resume_with_store()
        assert newest_in_store() == 2
        check_foreign(COPY)


class ResumingAfterATakeover:
    """Another machine has gone on from the store, while the copy has a checkpoint of its own."""

    def prepare(self):
        begin(BUCKET)
        add_foreign(BUCKET)
        resume_with_store()
        save(COPY, 25, 9)
        save(BUCKET, 30, 3)
        store().upload(io.BytesIO(b"another"), "owner")

    act = staticmethod(resume_with_store)

    def check(self, has_finished):
        assert newest_in_store() == 3
        resume_with_store()
        assert newest(COPY) == newest_in_store() == 3
        assert 9 in [newest(each) for each in Path().glob("copy.earlier*") if checkpoints_in(each)]
        check_foreign(BUCKET)


SCENES = {
    "save": Saving(30),
    "save again": Saving(20),
    "prune": Pruning(),
    "resume": Resuming(),
    "upload": Uploading(30),
    "upload again": Uploading(20),
    "resume from the only copy": ResumingFromTheOnlyCopy(),
    "resume after a takeover": ResumingAfterATakeover(),
}


def arm_at(number):
    """Makes the process kill itself just before its file operation of that number."""
    count = itertools.count()

    def hear(frame, event, function):
        is_call = event == "c_call"
        if is_call and is_file_operation(frame, function) and next(count) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    threading.setprofile(hear)
    sys.setprofile(hear)


def is_file_operation(frame, function):
    if isinstance(owner := function.__self__, io.BufferedWriter):
        return function.__name__ in ("write", "close", "__exit__") and not owner.closed
    if function is io.open:  # opening a file to read it changes nothing
        return "r" not in frame.f_locals.get("mode", "w")
    return owner is sys.modules["posix"] and function.__name__ in OPERATIONS | {"fstat", "sendfile"}


def main(scene):
    logging.disable()
    for folder in ("before", "now"):
        Path(folder).mkdir()
    os.chdir("before")
    scene.prepare()
    for number in itertools.count():
        os.chdir("..")
        shutil.rmtree("now")
        shutil.copytree("before", "now")
        os.chdir("now")
        if not (child := os.fork()):
            scene.act(lambda: arm_at(number))  # noqa: B023
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        scene.check(has_finished=not status)
        if not status:
            print(number)
            return


if __name__ == "__main__":
    main(SCENES[sys.argv[1]])
