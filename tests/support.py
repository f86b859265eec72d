"""Real processes, and the means to wait for them and to disturb them."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parent.parent
HEADRACE = [sys.executable, "-P", "-m", "headrace.cli"]


def wait_until(condition, seconds=30):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, f"still waiting after {seconds} s"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get(port, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as link:
        link.request("GET", path)
        response = link.getresponse()
        return response.status, response.read().decode()


def scrape(port):
    families = list(text_string_to_metric_families(get(port, "/metrics")[1]))
    samples = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    return samples, {f.name + "_total" * (f.type == "counter") for f in families}


def listed_metrics(prefix="headrace_"):
    return set(re.findall(rf"`({prefix}\w+)", (ROOT / "docs/monitoring.md").read_text()))


def numbered(number, steps=4, noise=0):
    """A trajectory that says which one it is, with `noise` bytes a step that do not compress."""
    trajectory = {"id": np.full(steps, number, np.int64)}
    if noise:
        trajectory["noise"] = np.random.default_rng(number).integers(0, 256, (steps, noise), "u1")
    return trajectory


def ids(batch):
    return batch.data["id"][:, 0].tolist()


def write(client, numbers, table="default", **options):
    with client.writer(table) as writer:
        for number in numbers:
            writer.put(numbered(number, **options))
    return writer.stats()


def is_balanced(table):
    settled = table.delivered + sum(table.dropped.values())
    return table.accepted == settled + table.queued + table.out_with_readers


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Program:
    """A process in a session of its own, whose output goes to a file."""

    def __init__(self, command, folder, log, variables=None):
        self.log = log
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HEADRACE_")}
        environment["PYTHONPATH"] = f"{ROOT / 'tests'}:{ROOT / 'examples'}"
        with log.open("w") as output:
            self.process = psutil.Popen(
                [str(part) for part in command],
                cwd=folder,
                env=environment | (variables or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._descendants = set()

    @property
    def output(self):
        return self.log.read_text()

    def expect(self, text, seconds=60):
        def seen():
            exited = self.process.poll() is not None
            assert text in self.output or not exited, self.output
            return text in self.output

        wait_until(seen, seconds)

    def children(self):
        """By the command that each runs."""
        found = {}
        for child in self.process.children():
            command = child.cmdline()
            found.setdefault(command[command.index("headrace.cli") + 1], []).append(child)
        self._descendants.update(self.process.children(recursive=True))
        return found

    def leftovers(self):
        return [child for child in self._descendants if not is_gone(child)]

    def wait(self, seconds=60):
        return int(self.process.wait(seconds))

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.wait(10)

    def destroy(self):
        if self.process.poll() is None:
            self._descendants.update(self.process.children(recursive=True))
            self.process.kill()
            self.process.wait(10)
        for child in self._descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class Proxy:
    """A TCP relay on loopback whose connections can be cut, or made deaf in one direction."""

    def __init__(self, address):
        host, port = address.split(":")
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.lose_requests = self.lose_responses = False
        self.request_bytes = 0
        self._sockets = []
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(self._target)
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets += [near, far]
                for route in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self._relay, args=route, daemon=True).start()

    def _relay(self, source, target, is_request):
        with source, contextlib.suppress(OSError):
            while data := source.recv(65536):
                self.request_bytes += is_request * len(data)
                if not (self.lose_requests if is_request else self.lose_responses):
                    target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def cut(self, lose_requests=False):
        self.lose_requests |= lose_requests
        sockets, self._sockets = self._sockets, []
        for end in sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self.lose_requests, self.lose_responses = lose_requests, False

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()


def step(envs, actions):
    """Steps all copies of a single-agent environment, and gives the step's parts side by side."""
    envs.send("", np.arange(len(next(iter(actions.values())))), actions)
    whole = envs.receive()
    rows = whole.rows[""]
    return SimpleNamespace(
        **rows.outcomes._asdict(),
        is_game_over=rows.outcomes.is_game_over,
        observations=rows.observations,
        episodes=whole.episodes,
        failed=tuple(whole.failed),
    )


def act(envs, *actions):
    return step(envs, {"action": np.array(actions)})
