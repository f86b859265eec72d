"""The faults of the chaos run. Each does its harm, and returns a wait for the recovery."""

import json
import signal
import time
from pathlib import Path

from hosts import wait_until

OUTAGE_SECONDS = 25
"""Longer than the 20 s in which gRPC gives a silent peer up."""


class Ledger:
    """What one shard says of itself. It is asked on its own host, which no partition hides."""

    def __init__(self, stack, shard):
        actor, names = stack.named("actor")[0], stack.folder / "hosts-loopback"
        names.write_text("127.0.0.1 localhost replay\n")
        script = Path(__file__).with_name("ledger_watch.py")
        mounts = stack.plan.specs[actor].read_only | {"/etc/hosts": names, "/watch.py": script}
        watch = stack.helper(actor, ["python", "/watch.py"], stack.hosts[shard], read_only=mounts)
        self._log, self._read, self._samples = watch.log, 0, []

    def samples(self):
        with self._log.open("rb") as log:
            log.seek(self._read)
            lines = [line for line in log if line.endswith(b"\n")]
        self._read += sum(map(len, lines))
        self._samples += [json.loads(line) for line in lines if line.startswith(b"{")]
        return self._samples


class Faults:
    def __init__(self, stack):
        self._stack = stack
        self.ledgers = {shard: Ledger(stack, shard) for shard in stack.named("replay")}

    def _wait_for_rise(self, figure, shards):
        """From now on, so that nothing from before the recovery counts."""
        since = time.monotonic()

        def has_risen(shard):
            values = [
                figure(each) for each in self.ledgers[shard].samples() if each["time"] > since
            ]
            return values and values[-1] > values[0]

        wait_until(lambda: any(map(has_risen, shards)), "trajectories to flow again", 300)

    def _actor_is_back(self, name):
        def accepted(sample):
            return sum(n for who, n in sample["producers"].items() if who.startswith(f"{name}:"))

        self._wait_for_rise(accepted, self.ledgers)

    def _shard_is_back(self, name):
        self._wait_for_rise(lambda sample: sample["accepted"], [name])
        self._wait_for_rise(lambda sample: sample["delivered"], [name])

    def _learner_is_back(self):
        """Both ranks must bring data, and not only one."""
        self._stack.wait_for_an_update()
        wait_until(lambda: not self._stack.updates()[-1]["starved_ranks"], "data on every rank")

    def _worker(self, name):
        """Neither tini nor torchrun above it, nor a helper below it."""
        processes = self._stack.containers[name].processes()
        (worker,) = (each for each in processes if each.name() == "headrace")
        return worker

    def _kill(self, name, *going_with_it):
        """Returns a wait for the end of those containers' lives."""
        containers = [self._stack.containers[each] for each in (name, *going_with_it)]
        lives = [(container, len(container.exits)) for container in containers]
        self._worker(name).kill()
        return lambda: wait_until(lambda: all(len(c.exits) > n for c, n in lives), "the exits")

    def _cut(self, name):
        with self._stack.hosts[name].cut():
            time.sleep(OUTAGE_SECONDS)

    def kill_actor(self, name):
        gone = self._kill(name)
        return lambda: (gone(), time.sleep(0.5), self._actor_is_back(name))

    def freeze_actor(self, name, seconds=1):
        worker = self._worker(name)
        worker.send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        worker.send_signal(signal.SIGCONT)
        return lambda: self._actor_is_back(name)

    def freeze_actor_long(self, name):
        return self.freeze_actor(name, OUTAGE_SECONDS)

    def cut_actor(self, name):
        self._cut(name)
        return lambda: self._actor_is_back(name)

    def kill_shard(self, name):
        gone = self._kill(name)
        return lambda: (gone(), self._shard_is_back(name))

    def cut_shard(self, name):
        self._cut(name)
        return lambda: self._shard_is_back(name)

    def kill_rank(self, name):
        gone = self._kill(name, *self._stack.named("learner"))
        return lambda: (gone(), self._learner_is_back())

    def cut_rank(self, name):
        self._cut(name)
        return self._learner_is_back
