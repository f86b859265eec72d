"""Loggers that behave, and some that do not."""

import json
import os
import time


class Copying:
    def __init__(self, folder, name="copy.jsonl"):
        self.path = folder / name

    def after_update(self, metrics):
        print("this must not confuse the learner")
        with self.path.open("a") as file:
            print(json.dumps(metrics), file=file)

    def close(self, reason):
        time.sleep(4)  # as W&B uploads: for longer than a logger may take over a row
        self.path.with_suffix(".reason").write_text(reason)


class Idle:
    def __init__(self, folder):
        pass


class Stopping(Idle):
    def after_update(self, metrics):
        return metrics["updates"] >= 3


class Hanging(Idle):
    def after_update(self, metrics):
        time.sleep(1000)


class Raising(Idle):
    def after_update(self, metrics):
        raise RuntimeError("no route to the tracker")


class Crashing(Idle):
    def after_update(self, metrics):
        os.kill(os.getpid(), 9)
