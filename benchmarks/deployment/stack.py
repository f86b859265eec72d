"""A plan brought up, with a host for each container, and a record of when it trains."""

import contextlib
import dataclasses
import itertools
import json
import signal
import threading
import time

from checks import check
from containers import Container
from hosts import network, wait_until


class Stack:
    def __init__(self, plan, lan, folder):
        self.plan, self.lan, self.folder = plan, lan, folder
        self.run_folder = plan.volumes["runs"] / "run"
        self.containers, self.helpers, self._numbers = {}, [], itertools.count()
        self.hosts = {name: lan.add(name) for name in plan.specs}
        self.names = folder / "hosts"
        """Stands in for the DNS of compose or of the cluster."""
        lines = [
            f"{h.address} {name} {' '.join(plan.names[name])}" for name, h in self.hosts.items()
        ]
        self.names.write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))
        self.update_times, self._closed = [], threading.Event()
        threading.Thread(target=self._note_updates, daemon=True).start()

    def named(self, role):
        return sorted(name for name in self.plan.specs if name.startswith(role))

    def _launch(self, host, spec):
        mounts = {"/etc/hosts": self.names, "/etc/resolv.conf": self.folder / "resolv.conf"}
        mounts["/etc/resolv.conf"].write_text("nameserver 127.0.0.1\n")
        spec = dataclasses.replace(spec, read_only=mounts | spec.read_only)
        return Container(host, spec, self.folder)

    def start(self, *names):
        for name in names:
            self.containers[name] = self._launch(self.hosts[name], self.plan.specs[name])

    def helper(self, name, program, host=None, **changes):
        """Runs a program once, with the image, variables and mounts of a container."""
        hostname = f"helper-{next(self._numbers)}"
        own = {"hostname": hostname, "entrypoint": program, "args": None, "restart": "no"}
        spec = dataclasses.replace(self.plan.specs[name], **own, **changes)
        self.helpers.append(self._launch(host or self.hosts[name], spec))
        return self.helpers[-1]

    def execute(self, name, *program, **variables):
        helper = self.helper(name, list(program), env=self.plan.specs[name].env | variables)
        return helper.wait(180), helper.log.read_text()

    def is_healthy(self, name):
        spec, host = self.plan.specs[name], self.hosts[name]
        if spec.health_check:
            return self.execute(name, *spec.health_check)[0] == 0
        return spec.probes and all(host.get(host.address, *probe) for probe in spec.probes)

    def wait_until_healthy(self, *names):
        for name in names:
            wait_until(lambda name=name: self.is_healthy(name) or time.sleep(0.5), name, 600)

    def _note_updates(self):
        size = 0
        while not self._closed.wait(0.02):
            with contextlib.suppress(FileNotFoundError):
                before, size = size, (self.run_folder / "metrics.jsonl").stat().st_size
                if size > before:
                    self.update_times.append(time.monotonic())

    def wait_for_an_update(self, seconds=300):
        seen = len(self.update_times)
        wait_until(lambda: len(self.update_times) > seen, "an update", seconds)

    def updates(self):
        lines = (self.run_folder / "metrics.jsonl").read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines]

    def check_target(self, target):
        exits = [self.containers[name].wait(1200) for name in self.named("learner")]
        summary = json.loads((self.run_folder / "summary.json").read_text())
        check(
            exits == [0, 0] and summary["mean_return"] >= target,
            f"two nodes reach a return of {summary['mean_return']:.1f} and exit 0, after "
            f"{summary['steps']:,} steps and {summary['seconds']:.0f} s of training",
            summary,
        )

    def stop(self, *names):
        """As an engine does, with each one's grace period. Returns the exit statuses."""
        for name in names:
            self.containers[name].stop()
        return [self.containers[name].wait() for name in names]

    def check_nothing_runs(self):
        for helper in self.helpers:
            helper.stop(signal.SIGKILL)
            helper.wait()
        left = {name: pids for name, host in self.hosts.items() if (pids := host.pids())}
        check(not left, f"no process is left on any of the {len(self.hosts)} hosts", left)

    def close(self):
        self._closed.set()
        for container in (*self.containers.values(), *self.helpers):
            container.stop(signal.SIGKILL)


@contextlib.contextmanager
def deployed(plan, folder):
    with network() as lan, contextlib.closing(Stack(plan, lan, folder)) as stack:
        yield stack
