"""Slows each part of one running system in turn, and asks `headrace status` what the limit is.

    python benchmarks/diagnosis.py

Prints a JSON line for each part, and exits with 1 if any answer is wrong. Actor and learner import
this file too, for the environment and the algorithm that it slows.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import gymnasium

from headrace.agents.ppo.agent import Ppo

HEADRACE = [sys.executable, "-m", "headrace.cli"]
SETTLE_SECONDS = 20
SLOW_LINK_BYTES_A_SECOND = 100_000


class SlowEnv(gymnasium.Wrapper):
    def step(self, action):
        if Path("actors").exists():
            time.sleep(0.001)
        return super().step(action)


class SlowPpo(Ppo):
    def update(self, batch, context):
        super().update(batch, context)
        time.sleep(0.5 * Path("learner").exists())


def relay(listener, port, folder):
    """The actor's link."""

    def carry(source, target):
        with source, contextlib.suppress(OSError):
            while data := source.recv(4096):
                time.sleep((folder / "network").exists() * len(data) / SLOW_LINK_BYTES_A_SECOND)
                target.sendall(data)

    with contextlib.suppress(OSError):
        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for source, target in (ends, ends[::-1]):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=carry, args=(source, target), daemon=True).start()


def throttle(server, seconds):
    """As a tight CPU quota would."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        server.send_signal(signal.SIGSTOP)
        time.sleep(0.4)
        server.send_signal(signal.SIGCONT)
        time.sleep(0.005)


def main(stack):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}

    def start(*arguments, stdout=subprocess.DEVNULL):
        process = subprocess.Popen(
            [*HEADRACE, *arguments], cwd=folder, env=variables, stdout=stdout
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    def status():
        command = [*HEADRACE, "status", f"--replay={address}", "--json"]
        return json.loads(subprocess.check_output(command, timeout=30))

    server = start("replay", "--listen=127.0.0.1:0", stdout=subprocess.PIPE)
    address = server.stdout.readline().split()[-1].decode()
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    route = (listener, int(address.rpartition(":")[2]), folder)
    threading.Thread(target=relay, args=route, daemon=True).start()
    start("actor", f"--replay=127.0.0.1:{listener.getsockname()[1]}", "--allow-import=diagnosis")
    start(
        *("learner", "--env=CartPole-v1", "--steps=1e9", f"--replay={address}", "--out=run"),
        *("--set=algorithm=diagnosis:SlowPpo", "--set=env.wrappers=[{type: 'diagnosis:SlowEnv'}]"),
    )
    end = time.monotonic() + 60
    while not status()["steps"] and time.monotonic() < end:
        time.sleep(1)
    wrong = 0
    for part in ("actors", "learner", "network", "replay"):
        (folder / part).touch()
        throttle(server, SETTLE_SECONDS) if part == "replay" else time.sleep(SETTLE_SECONDS)
        found = status()
        (folder / part).unlink()
        wrong += found["limit"] != part
        print(
            json.dumps({"slowed": part, **{k: found[k] for k in ("limit", "diagnosis")}}),
            flush=True,
        )
    return int(wrong > 0)


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        sys.exit(main(stack))
