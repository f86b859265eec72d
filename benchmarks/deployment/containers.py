"""Runs an image's root file system on a host, as an engine would. Needs bubblewrap.

A container has its own mounts, process ids and host name, a read-only root, the image's user and no
capabilities. No cgroup limits it.
"""

import contextlib
import json
import signal
import subprocess
import threading
from dataclasses import dataclass, field
from pathlib import Path

import psutil

RESTART_SECONDS = 1.0


@dataclass
class Spec:
    image: Path
    """A folder that images.py made."""
    hostname: str
    entrypoint: list[str] | None = None
    args: list[str] | None = None
    env: dict[str, str] = field(default_factory=dict)
    read_only: dict[str, Path] = field(default_factory=dict)
    writable: dict[str, Path] = field(default_factory=dict)
    tmpfs: list[str] = field(default_factory=list)
    restart: str = "no"
    """Or "on-failure", or "always"."""
    grace_seconds: float = 10
    memory_limit: int | None = None
    """Shown to the process as its cgroup's limit, and not enforced."""
    probes: list[tuple[int, str]] = field(default_factory=list)
    """Ports and paths."""
    health_check: list[str] | None = None


def _command(spec, folder):
    image = json.loads((spec.image / "config.json").read_text())
    env = dict(pair.split("=", 1) for pair in image["Env"]) | spec.env
    user, group = image["User"].split(":")
    default_args = [] if spec.entrypoint else image.get("Cmd", [])
    program = (spec.entrypoint or image["Entrypoint"]) + (spec.args or default_args)
    limit = folder / f"{spec.hostname}.memory.max"
    limit.write_text(f"{spec.memory_limit or 'max'}\n")
    words = ["bwrap", "--unshare-pid", "--as-pid-1", "--unshare-ipc", "--unshare-uts"]
    words += ["--hostname", spec.hostname, "--bind", spec.image / "root", "/", "--chdir", "/"]
    words += ["--proc", "/proc", "--dev", "/dev"]
    for target in dict.fromkeys(["/dev/shm", *spec.tmpfs]):
        words += ["--perms", "1777", "--tmpfs", target]
    read_only = spec.read_only | {"/sys/fs/cgroup/memory.max": limit}
    for flag, mounts in (("--bind", spec.writable), ("--ro-bind", read_only)):
        for target, source in mounts.items():
            # bubblewrap would make a missing parent that only root may enter.
            words += ["--dir", Path(target).parent, flag, source, target]
    words += ["--remount-ro", "/", "setpriv", f"--reuid={user}", f"--regid={group}"]
    words += ["--clear-groups", "--bounding-set=-all", "--inh-caps=-all", "--no-new-privs"]
    return words + program, env


class Container:
    def __init__(self, host, spec, folder):
        self.host, self.spec, self.log = host, spec, folder / f"{spec.hostname}.log"
        self.exits = []
        """The exit status of each life that is over."""
        self._folder, self._stopping, self._lock = folder, threading.Event(), threading.Lock()
        self._launch()
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._keeper.start()

    def _launch(self):
        words, env = _command(self.spec, self._folder)
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                self.host.command(*words), env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _keep(self):
        while True:
            self.exits.append(self._process.wait())
            again = {"no": False, "on-failure": self.exits[-1], "always": True}[self.spec.restart]
            if not again or self._stopping.wait(RESTART_SECONDS):
                return
            with self._lock:
                if self._stopping.is_set():
                    return
                self._launch()

    @property
    def has_ended(self):
        return not self._keeper.is_alive()

    def processes(self):
        """Process 1 comes first."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process.returncode is None:  # or its id may be another's by now
                return psutil.Process(self._process.pid).children(recursive=True)
        return []

    def send(self, how):
        for process in self.processes()[:1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(how)

    def stop(self, how=signal.SIGTERM):
        """Signals process 1, and keeps the container from starting again."""
        with self._lock:
            self._stopping.set()
        self.send(how)

    def wait(self, seconds=None):
        """The last exit status. By default it has its grace period to end."""
        seconds = seconds or self.spec.grace_seconds
        self._keeper.join(seconds)
        if not self.has_ended:
            raise TimeoutError(f"{self.spec.hostname} still runs after {seconds} s: {self.log}")
        return self.exits[-1]
