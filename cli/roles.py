"""Does each command's work, once its flags are parsed."""

import contextlib
import functools
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..core.errors import ConfigError
from ..core.machine import importing, reuse_freed_memory
from ..core.settings import Raw
from ..core.stopping import Stopped
from ..launch.process import Process

if TYPE_CHECKING:
    from ..agents.spec import RunSpec
    from ..client import Client
    from ..envs.wrappers import Wrapped
    from ..inference.policy_service import PolicyServer
    from ..replay.access import Access, SimulatorAccess

_STOP_SECONDS = 8.0
# A learner frees and allocates the same tensors at every step; the server frees for good.
_TRAINING_HEAP_SLACK = 1 << 30
_SERVER_HEAP_SLACK = 64 << 20


def train(
    process: Process,
    raw: Raw,
    out: Path | None,
    resume: bool,
    has_endpoint: bool,
    access: "SimulatorAccess",
) -> None:
    from ..experiment.checks import check_processes
    from ..experiment.resolution import resolve
    from ..launch.folders import claim_run_folder
    from ..launch.inspector import Inspector
    from ..launch.launcher import Launcher, child_variables
    from ..launch.port import claim_port

    process.stop.enforce(_STOP_SECONDS + 1.5)
    variables = child_variables(has_endpoint) | access.to_variables()
    with contextlib.closing(Inspector(process.stop, variables)) as inspector:
        experiment, spaces = resolve(raw, out if resume else None, inspector)
        check_processes(experiment)
        port: contextlib.AbstractContextManager[str] = contextlib.nullcontext("")
        if experiment.env.is_remote and not experiment.dataset:
            port = claim_port(experiment.env.listen, access, experiment.actor.count > 1)
        with port as address, claim_run_folder(out, experiment, spaces, resume) as job:
            summary = Launcher(experiment, job, process, variables, inspector, address).run()
    process.tell_parent("ended", (summary, job.folder))


def inspect(process: Process, token: str | None) -> None:
    """Answers an `Inspector`. With a batched simulator, it then waits to become an actor."""
    process.stop.enforce(_STOP_SECONDS)
    with importing():
        from ..envs import factory

    spaces, simulator = factory.inspect(*process.next_order())
    process.tell_parent("inspected", spaces)
    if not simulator:
        return
    try:
        replay, allowed_modules, inference = process.next_order()
    except Stopped:
        simulator.env.close()
        raise
    client = connect(replay, token, False, None, None, None)
    actor(process, client, allowed_modules, False, inference, simulator)


def replay(
    process: Process, raw: Raw, listen: str, access: "Access", exit_when_finished: bool
) -> None:
    reuse_freed_memory(_SERVER_HEAP_SLACK)
    import uvloop

    from ..experiment.config import replay_config
    from ..replay.server import serve

    config = replay_config(raw)
    ready = functools.partial(_say_listening, process)
    process.stop.enforce(_STOP_SECONDS)
    uvloop.run(
        serve(config, listen, access, process.stop, ready, process.vitals, exit_when_finished)
    )


def _say_listening(process: Process, address: str) -> None:
    if process.parent:
        process.tell_parent("listening", address)
    else:
        process.say(f"Listening on {address}")


def connect(
    addresses: str,
    token: str | None,
    tls: bool,
    ca: Path | None,
    cert: Path | None,
    key: Path | None,
) -> "Client":
    """Returns a client of replay, with TLS if any of the TLS flags is given."""
    reuse_freed_memory(_TRAINING_HEAP_SLACK)
    from ..client import Client, Tls

    uses_tls = tls or ca or cert or key
    return Client(addresses, token=token, tls=Tls(ca, cert, key) if uses_tls else None)


class SimulatorPort(NamedTuple):
    """These flags say how an actor listens for outside simulators."""

    listen: str | None
    """This address takes the place of the run's `env.listen`."""
    is_shared: bool
    access: "SimulatorAccess"


def _listen_for_simulators(
    process: Process, port: SimulatorPort | None, spec: "RunSpec"
) -> "PolicyServer":
    from ..inference.policy_service import PolicyServer

    assert port, "only an actor that has built its own simulator lacks these flags"
    listen = port.listen or spec.env.listen
    server = PolicyServer(spec.spaces, spec.env, listen, port.access, shares_port=port.is_shared)
    _say_listening(process, server.address)
    return server


def actor(
    process: Process,
    client: "Client",
    allowed_modules: Collection[str],
    exit_when_finished: bool,
    inference: str | None,
    simulator: "Wrapped | None" = None,
    port: "SimulatorPort | None" = None,
) -> None:
    from ..core.imports import require_environments, require_training
    from ..core.protocol import split_address

    if inference:
        split_address(inference)
        require_environments()
    else:
        try:
            require_training()
        except ConfigError as error:
            raise ConfigError(f"{error}\nWith --inference, an actor does without it.") from None
    process.stop.enforce(_STOP_SECONDS)
    with importing():
        from ..actor.main import run_actor

        if not inference:
            from ..agents import local_inference  # noqa: F401

    run_actor(
        client,
        allowed_modules,
        exit_when_finished,
        process.stop,
        process.vitals,
        functools.partial(_listen_for_simulators, process, port),
        inference,
        simulator,
    )
    _report_end(process, "Actor")


def inference(
    process: Process,
    client: "Client",
    settings: Raw,
    listen: str,
    access: "Access",
    allowed_modules: Collection[str],
    exit_when_finished: bool,
) -> None:
    import uvloop

    from ..core.imports import require_training
    from ..core.settings import validate
    from ..inference.main import InferenceConfig

    config = validate(InferenceConfig, settings)
    require_training()
    process.stop.enforce(_STOP_SECONDS)
    with importing():
        from ..inference.main import InferenceRole

    role = InferenceRole(client, config, allowed_modules, process.stop, process.vitals)
    ready = functools.partial(_say_listening, process)
    uvloop.run(role.serve(listen, access, ready, exit_when_finished))
    _report_end(process, "Inference")


def serve(process: Process, **options: Any) -> None:
    from ..core.imports import require_training

    require_training()
    process.stop.enforce(_STOP_SECONDS)
    with importing():
        from ..inference import serve

    ready = functools.partial(_say_listening, process)
    serve.serve(serve.Serving(**options), process.stop, process.vitals, ready)
    _report_end(process, "Serving")


def feed(process: Process, client: "Client", source: str, exit_when_finished: bool) -> None:
    process.stop.enforce(_STOP_SECONDS)
    from ..actor.feeder import run_feeder
    from ..offline.dataset import find_tables

    find_tables(source)  # refuses a wrong path before the wait for a run
    run_feeder(client, source, exit_when_finished, process.stop, process.vitals)
    _report_end(process, "Feeder")


def _report_end(process: Process, role: str) -> None:
    if not process.parent:
        process.say(f"{role} ended: {process.stop.reason}.")
    elif process.stop.reason.outcome == "finished":
        process.tell_parent("finished", None)


def learner(
    process: Process,
    client: "Client",
    raw: Raw,
    out: Path | None,
    resume: bool,
    may_start_over: bool,
    addresses: str,
) -> None:
    from ..experiment.resolution import resolve
    from ..launch.display import Display, describe_end
    from ..launch.folders import claim_run_folder, record_settings
    from ..launch.inspector import Inspector
    from ..learner.placement import find_placement
    from ..runs.folder import Live, advertising_server
    from ..runs.progress import Progress

    process.stop.enforce(_STOP_SECONDS)
    parent = process.parent
    place = find_placement()
    owns_folder = not parent and place.rank == 0
    with contextlib.ExitStack() as stack:
        stack.callback(_fail_if_cut_short, process)
        known = process.next_order() if parent else None  # the launcher has found the spaces
        inspector = (lambda *_: known) if known else Inspector(process.stop)
        experiment, spaces = resolve(raw, out if resume else None, inspector)
        job = experiment.job(spaces, out or Path(), resume)
        if owns_folder:
            job = stack.enter_context(
                claim_run_folder(out, experiment, spaces, resume, may_start_over)
            )
        with importing():
            from ..learner.main import run_learner

        log = process.say if process.log.json_role else None
        display = Display(experiment.title, job.horizon, log)

        def report(progress: Progress) -> None:
            if parent:
                process.tell_parent("progress", progress)
            else:
                display.show(progress)

        on_start = functools.partial(record_settings, job.folder, experiment)

        def on_logging(updates: int) -> None:
            if parent:
                process.tell_parent("logging", (job.folder.absolute(), updates))
            else:
                stack.enter_context(advertising_server(job.folder, Live(addresses, None)))

        on_saved = functools.partial(process.tell_parent, "ended")
        with client, display if owns_folder else contextlib.nullcontext():
            summary = run_learner(
                job,
                place,
                client,
                process.stop,
                report,
                process.vitals,
                on_start,
                on_logging,
                on_saved,
            )
    if summary and parent:
        on_saved(summary)
    elif summary:
        process.say(describe_end(summary, job.folder))


def check_learner(process: Process, raw: Raw, out: Path | None, resume: bool) -> None:
    """Checks the settings, the folder and the device, without training.

    A mistake gives exit status 2 here, which torchrun would turn into that of any other failure.
    """
    from ..experiment.checks import check_resumable
    from ..experiment.resolution import resolve
    from ..launch.inspector import Inspector

    experiment, spaces = resolve(raw, out if resume else None, Inspector(process.stop))
    if resume and out:
        check_resumable(experiment.job(spaces, out, resume))
    if experiment.learner.device not in ("auto", "cpu"):
        from ..nets.devices import choose_device

        choose_device(experiment.learner.device, "learner.device")
    process.say(f"The settings are in order, and the run would {'resume' if resume else 'start'}.")


def _fail_if_cut_short(process: Process) -> None:
    """Makes a rank that was stopped under torchrun exit with a failure.

    torchrun would pass a 0 on, and a Kubernetes Job never restarts a node that has completed.
    """
    if process.stop and not process.parent and "TORCHELASTIC_RUN_ID" in os.environ:
        process.stop.exit_status = process.stop.exit_status or os.EX_TEMPFAIL


def evaluate(process: Process, as_json: bool, **options: Any) -> None:
    from ..core.imports import require_training
    from ..launch.display import describe_evaluation

    require_training()
    process.stop.enforce(_STOP_SECONDS)
    with importing():
        from ..evaluation import episodes

    # What an environment prints, from native code or a subprocess too, must not join the result.
    with contextlib.suppress(Stopped), os.fdopen(os.dup(1), "w", encoding="utf-8") as output:
        os.dup2(2, 1)
        result = episodes.evaluate(episodes.Evaluation(**options), process.stop)
        print(json.dumps(result) if as_json else describe_evaluation(result), file=output)


def export(process: Process, folder: Path, checkpoint: str, path: Path, policy: str | None) -> None:
    from ..core.imports import require_extra, require_training

    require_training()
    require_extra("onnx", "onnx", "onnxscript", "onnxruntime")
    process.stop.enforce(0.1)  # tracing ignores requests to stop, and there is nothing to save
    with importing():
        from ..evaluation.export import export_onnx

    process.say(export_onnx(folder, checkpoint, path, policy))


def record(process: Process, **options: Any) -> None:
    from ..core.imports import require_training
    from ..launch.display import describe_recording

    require_training()
    process.stop.enforce(_STOP_SECONDS)
    with importing():
        from ..evaluation import recording

    with contextlib.suppress(Stopped):
        result = recording.record(recording.Recording(**options), process.stop)
        process.say(describe_recording(result))
