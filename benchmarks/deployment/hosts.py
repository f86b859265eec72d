"""Hosts on one switch, each a network namespace. Needs root and iproute2.

    with network() as lan:
        server, client = lan.add("server"), lan.add("client")
        server.start("headrace", "replay", f"--listen={server.address}:50051", ...)
        client.shape("2mbit")
        with client.cut():
            ...

The switch has a namespace of its own, so nothing here touches or reaches the machine's network.
"""

import concurrent.futures
import contextlib
import ctypes
import http.client
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil

_CLONE_NEWNET = 0x40000000


def _ip(*words):
    command = ["ip", *words]
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, timeout=30).stdout


def wait_until(condition, what, seconds=120, pause=0.05):
    """Returns the condition's first true value."""
    end = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > end:
            raise TimeoutError(f"Waited {seconds} s for {what}.")
        time.sleep(pause)
    return result


class Host:
    def __init__(self, name, namespace, switch, number):
        self.name, self.namespace, self.address = name, namespace, f"192.0.2.{number}"
        self._switch, self._port, self._started = switch, f"port{number}", []

    def connect(self):
        peer = ("peer", "name", "eth0", "netns", self.namespace)
        _ip("-n", self._switch, "link", "add", "name", self._port, "type", "veth", *peer)
        _ip("-n", self._switch, "link", "set", "dev", self._port, "master", "bridge0", "up")
        _ip("-n", self.namespace, "address", "add", f"{self.address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            _ip("-n", self.namespace, "link", "set", "dev", device, "up")

    def command(self, *words):
        return ["ip", "netns", "exec", self.namespace, *map(str, words)]

    def start(self, *words, **options):
        """The process is killed with the network, if it is still there."""
        self._started.append(psutil.Popen(self.command(*words), text=True, **options))
        return self._started[-1]

    def run(self, *words, timeout=120, **options):
        command = self.command(*words)
        return subprocess.run(command, text=True, capture_output=True, timeout=timeout, **options)

    def get(self, address, port, path):
        """The body of an HTTP answer to this host, or None for anything but 200."""

        def ask():
            with Path("/run/netns", self.namespace).open() as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), "setns")
            connection = http.client.HTTPConnection(address, port, timeout=5)
            with contextlib.closing(connection), contextlib.suppress(OSError):
                connection.request("GET", path)
                answer = connection.getresponse()
                return answer.read().decode() if answer.status == 200 else None

        with concurrent.futures.ThreadPoolExecutor(1) as thread:  # setns moves one thread
            return thread.submit(ask).result()

    def shape(self, rate):
        """Limits the link in both directions to a rate such as "2mbit". None lifts the limit."""
        bucket = ("tbf", "rate", rate, "burst", "4kb", "latency", "200ms") if rate else ("pfifo",)
        for namespace, device in ((self.namespace, "eth0"), (self._switch, self._port)):
            _ip(
                "netns", "exec", namespace, "tc", "qdisc", "replace", "dev", device, "root", *bucket
            )

    @contextlib.contextmanager
    def cut(self):
        """Packets vanish while the link stays up, so neither side is told."""
        _ip("-n", self._switch, "link", "set", "dev", self._port, "nomaster")
        try:
            yield
        finally:
            _ip("-n", self._switch, "link", "set", "dev", self._port, "master", "bridge0")

    def pids(self):
        """Every process on this host, whoever its parent is by now."""
        return [int(pid) for pid in _ip("netns", "pids", self.namespace).split()]

    def remove(self):
        for process in self._started:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
                process.wait(30)
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        _ip("netns", "delete", self.namespace)


class Network:
    def __init__(self, cleanup):
        self.hosts, self._cleanup = {}, cleanup
        self._switch = f"headrace-{os.getpid()}-{os.urandom(2).hex()}"
        _ip("netns", "add", self._switch)
        cleanup.callback(_ip, "netns", "delete", self._switch)
        _ip("-n", self._switch, "link", "add", "name", "bridge0", "up", "type", "bridge")

    def add(self, name):
        host = Host(name, f"{self._switch}-{name}", self._switch, len(self.hosts) + 1)
        _ip("netns", "add", host.namespace)
        self._cleanup.callback(host.remove)
        host.connect()
        self.hosts[name] = host
        return host


@contextlib.contextmanager
def network():
    # `timeout` and CI send SIGTERM, which must also remove the namespaces.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.ExitStack() as cleanup:
            yield Network(cleanup)
    finally:
        signal.signal(signal.SIGTERM, before)
