"""What each command does once its flags are read."""

import contextlib
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.machine import reuse_freed_memory
from .process import Process
from .sources import Raw

if TYPE_CHECKING:
    from ..client import Client
    from ..replay.access import Access

_STOP_SECONDS = 8.0
# A learner frees and allocates the same tensors at every step; the server frees for good.
_TRAINING_HEAP_SLACK, _SERVER_HEAP_SLACK = 1 << 30, 64 << 20


def train(process: Process, raw: Raw, out: Path | None) -> int:
    import uvloop

    from .experiment import resolve
    from .folders import claim_run_folder
    from .launcher import Launcher

    process.stop.enforce(_STOP_SECONDS + 1.5)
    experiment, _ = resolve(raw)
    return uvloop.run(Launcher(experiment, claim_run_folder(out, experiment), process.stop).run())


def replay(process: Process, raw: Raw, listen: str, access: "Access") -> None:
    reuse_freed_memory(_SERVER_HEAP_SLACK)
    import uvloop

    from ..replay.server import serve
    from .experiment import replay_config

    def ready(address: str) -> None:
        if process.tether:
            process.tether.send("listening", address)
        else:
            print(f"Listening on {address}", flush=True)

    config = replay_config(raw)
    if config.snapshot_dir is None:  # the last snapshot takes as long as the disk needs
        process.stop.enforce(_STOP_SECONDS)
    uvloop.run(serve(config, listen, access, process.stop, ready))


def connect(
    addresses: str,
    token: str | None,
    tls: bool,
    ca: Path | None,
    cert: Path | None,
    key: Path | None,
) -> "Client":
    reuse_freed_memory(_TRAINING_HEAP_SLACK)
    from ..client import Client, Tls

    return Client(
        addresses, token=token, tls=Tls(ca, cert, key) if tls or ca or cert or key else None
    )


def actor(process: Process, client: "Client", allowed_modules: Collection[str]) -> None:
    from ..core.extras import require_training

    require_training()
    process.stop.enforce(_STOP_SECONDS)
    from ..actor.rollout import run_actor

    run_actor(client, allowed_modules, process.stop)
    if not process.tether:
        print(f"Actor ended: {process.stop.reason}.")


def learner(process: Process, client: "Client", raw: Raw, out: Path | None) -> None:
    from ..learner.progress import Progress
    from .display import Display, describe_end, say
    from .experiment import resolve
    from .folders import claim_run_folder

    process.stop.enforce(_STOP_SECONDS)
    (experiment, spaces), tether = resolve(raw), process.tether
    folder = out if tether and out else claim_run_folder(out, experiment)
    from ..learner.training import run_learner

    display = Display(experiment.env.id, experiment.steps)

    def report(progress: Progress) -> None:
        if tether:
            tether.send("progress", vars(progress))
        else:
            display.show(progress)

    with client, contextlib.nullcontext() if tether else display:
        summary = run_learner(experiment.job(spaces, folder), client, process.stop, report)
    if tether:
        tether.send("ended", vars(summary))
    else:
        say(describe_end(summary, folder))
