"""Defines the commands and their flags. Each imports what it needs, so that --help stays quick."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.errors import ConfigError
from ..core.protocol import read_token_files
from ..core.settings import parse_yaml
from ..experiment.sources import gather, presets
from . import roles

app = typer.Typer(
    help="Headrace runs actors, replay and a learner for reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _option(name: str, metavar: str | None, text: str, **limits: Any) -> Any:
    """Returns a flag that the environment variable `HEADRACE_<NAME>` can also set."""
    variable = f"HEADRACE_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", metavar=metavar, help=text, envvar=variable, **limits)


Source = Annotated[
    str | None,
    typer.Argument(metavar="[PRESET | FILE.yaml]", help=f"The presets are {', '.join(presets())}."),
]
Env = Annotated[
    str | None, _option("env", "ID", "Train on this, as in CartPole-v1 or procgen:starpilot.")
]
Steps = Annotated[str | None, _option("steps", "N", "Stop after this many steps, as in 1e6.")]
Seed = Annotated[str | None, _option("seed", "N", "Seed the network and the actors.")]
Out = Annotated[
    str | None, _option("out", "DIR|URL", "Write the run here. Default: a new folder in runs/.")
]
Resume = Annotated[bool, _option("resume", None, "Go on from the last checkpoint in --out.")]
Assignments = Annotated[list[str] | None, _option("set", "KEY=VALUE", "Change any setting.")]
_REPLAY_OPTION = _option("replay", "HOST:PORT[,...]", "Use this replay server, or these shards.")
Replay = Annotated[str, _REPLAY_OPTION]
Metrics = Annotated[
    str | None, _option("metrics", "HOST:PORT", "Serve /metrics, /healthz and /readyz here.")
]
LogFormat = Annotated[str, _option("log-format", "FORMAT", "Log as text or json.")]
ExitWhenFinished = Annotated[
    bool, _option("exit-when-finished", None, "Do not stay for another run after a finished one.")
]
AsJson = Annotated[bool, _option("json", None, "Print JSON.")]
Token = Annotated[str | None, _option("token", "TOKEN", "Send this token. Its variable is safer.")]
UseTls = Annotated[bool, _option("tls", None, "Use TLS. The other --tls flags imply this.")]
TlsCa = Annotated[Path | None, _option("tls-ca", "FILE", "Trust this authority for the server.")]
TlsCert = Annotated[Path | None, _option("tls-cert", "FILE", "Present this certificate.")]
TlsKey = Annotated[Path | None, _option("tls-key", "FILE", "Use this key for --tls-cert.")]
TlsClientCa = Annotated[
    Path | None,
    _option("tls-client-ca", "FILE", "Require client certificates from this authority."),
]
Listen = Annotated[str, _option("listen", "HOST:PORT", "Listen here. Port 0 picks a free one.")]
AllowUnauthenticated = Annotated[
    bool, _option("allow-unauthenticated", None, "Listen beyond loopback with no token.")
]
AllowImport = Annotated[
    list[str] | None, _option("allow-import", "MODULE", "Let the run import this module.")
]
RunFolder = Annotated[str, typer.Argument(metavar="RUN_DIR")]
Episodes = Annotated[int, _option("episodes", "N", "Play this many episodes.", min=1)]
Which = Annotated[str, _option("checkpoint", "WHICH", "Use last, best or the one at STEPS.")]
Sample = Annotated[bool, _option("sample", None, "Sample actions, as in training.")]
MaxSteps = Annotated[int, _option("max-steps", "N", "Truncate episodes after N steps.", min=1)]
EpisodeSeed = Annotated[int, _option("seed", "N", "Seed the episodes.", min=0, max=2**63 - 1)]


def _parse_numbers(**flags: str | None) -> dict[str, Any]:
    """Parses flags as YAML. A `null` stays text and is refused later, as None means not given."""
    parsed = {key: text and parse_yaml(text, f"--{key}") for key, text in flags.items()}
    return {key: flags[key] if value is None else value for key, value in parsed.items()}


def _readable(location: str, weights: bool = True) -> Path:
    from ..runs.remote import readable

    return readable(location, weights)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"headrace {version('headrace')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """Reads the token files before any command runs."""
    read_token_files()


@app.command()
def train(
    context: typer.Context,
    source: Source = None,
    env: Env = None,
    steps: Steps = None,
    actors: Annotated[str | None, _option("actors", "N", "Start N actors or feeders.")] = None,
    learners: Annotated[str | None, _option("learners", "N", "Start N learner ranks.")] = None,
    seed: Seed = None,
    out: Out = None,
    resume: Resume = False,
    assignments: Assignments = None,
    metrics: Metrics = None,
) -> None:
    """Train on this machine, with replay, learner ranks and actors."""
    context.obj.begin_role("launcher", "text", metrics)
    from ..launch.folders import source_for, working_folder
    from ..launch.process import private_assignments

    flags = {
        "env.id": env,
        "actor.count": _parse_numbers(actors=actors)["actors"],
        "learner.count": _parse_numbers(learners=learners)["learners"],
        **_parse_numbers(steps=steps, seed=seed),
    }
    assignments = [*(assignments or []), *private_assignments()]
    with working_folder(out, True, resume, context.obj.stop) as folder:
        raw = gather(source_for(source, folder, resume), flags, assignments)
        roles.train(context.obj, raw, folder, resume, bool(metrics))


@app.command()
def sweep(
    context: typer.Context,
    location: Annotated[
        str, _option("out", "DIR", "Write each run's folder and report.html here.")
    ],
    source: Source = None,
    env: Env = None,
    steps: Steps = None,
    assignments: Assignments = None,
    seeds: Annotated[
        int | None,
        _option("seeds", "N", "Run N seeds of each setting. Default: 3, or 1 in a search.", min=1),
    ] = None,
    grid: Annotated[list[str] | None, _option("grid", "KEY=A,B", "Try each of these.")] = None,
    search: Annotated[
        list[str] | None,
        _option("search", "KEY=LOW..HIGH", "Let Optuna choose. KEY=A,B works too."),
    ] = None,
    trials: Annotated[
        int | None, _option("trials", "N", "Try N settings in a search. Default: 20.", min=1)
    ] = None,
    jobs: Annotated[
        int | None,
        _option("jobs", "N", "Train N runs at once. Default: what fits.", min=1, max=1024),
    ] = None,
    resume: Annotated[bool, _option("resume", None, "Refuse to start a new sweep.")] = False,
) -> None:
    """Train over seeds and settings, and compare them. The same command resumes a sweep."""
    from ..launch.sweep import make_plan, run_sweep
    from ..runs.remote import is_url
    from ..runs.sweeps import read_plan

    if is_url(location):
        raise ConfigError("A sweep needs a folder on this machine. Change --out.")
    out = Path(location)
    context.obj.use_background_output()
    if resume and not read_plan(out):
        raise ConfigError(f"{out} holds no sweep to resume. Check --out.")
    raw = gather(source, {"env.id": env, **_parse_numbers(steps=steps)}, assignments or [])
    plan = make_plan(out, raw, seeds, grid or [], search or [], trials)
    run_sweep(out, plan, jobs, context.obj.stop)


@app.command()
def replay(
    context: typer.Context,
    source: Annotated[str | None, typer.Argument(metavar="[FILE.yaml]")] = None,
    listen: Listen = "127.0.0.1:50051",
    max_bytes: Annotated[
        str | None, _option("max-bytes", "SIZE", "Hold at most this much, as in 64MB or 1GiB.")
    ] = None,
    on_full: Annotated[
        str | None,
        _option(
            "on-full",
            "POLICY",
            "Choose what a full table does: "
            "block, drop-oldest, drop-newest, drop-lowest-priority or fair-share.",
        ),
    ] = None,
    snapshot_dir: Annotated[
        Path | None, _option("snapshot-dir", "DIR", "Save here, and restore from here.")
    ] = None,
    assignments: Assignments = None,
    token: Annotated[str | None, _option("token", "TOKEN", "This token allows everything.")] = None,
    actor_token: Annotated[
        str | None,
        _option("actor-token", "TOKEN", "This token allows writing, and fetching weights."),
    ] = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    tls_client_ca: TlsClientCa = None,
    allow_unauthenticated: AllowUnauthenticated = False,
    exit_when_finished: ExitWhenFinished = False,
    metrics: Metrics = None,
    log_format: LogFormat = "text",
) -> None:
    """Serve tables of trajectories, and the newest weights."""
    context.obj.begin_role("replay", log_format, metrics)
    from ..replay.access import Access

    flags = {
        "replay.max_bytes": max_bytes,
        "replay.on_full": on_full,
        "replay.snapshot_dir": snapshot_dir,
    }
    access = Access(token, actor_token, tls_cert, tls_key, tls_client_ca, allow_unauthenticated)
    roles.replay(
        context.obj, gather(source, flags, assignments or []), listen, access, exit_when_finished
    )


@app.command()
def actor(
    context: typer.Context,
    replay: Replay,
    inference: Annotated[
        str | None, _option("inference", "HOST:PORT", "Use this server if actor.inference=central.")
    ] = None,
    allow_import: AllowImport = None,
    token: Token = None,
    tls: UseTls = False,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    exit_when_finished: ExitWhenFinished = False,
    metrics: Metrics = None,
    log_format: LogFormat = "text",
) -> None:
    """Step environments for whatever run the replay server has."""
    context.obj.begin_role("actor", log_format, metrics)
    client = roles.connect(replay, token, tls, tls_ca, tls_cert, tls_key)
    roles.actor(context.obj, client, allow_import or [], exit_when_finished, inference)


@app.command()
def inference(
    context: typer.Context,
    replay: Replay,
    listen: Listen = "127.0.0.1:50052",
    batch_size: Annotated[
        str | None, _option("batch-size", "N", "Batch at most N observations. Default: 1024.")
    ] = None,
    deadline_seconds: Annotated[
        str | None,
        _option("deadline-seconds", "S", "Let a request wait S for others. Default: 0.002."),
    ] = None,
    max_bytes: Annotated[
        str | None, _option("max-bytes", "SIZE", "Limit the queue of requests. Default: 256MB.")
    ] = None,
    allow_import: AllowImport = None,
    token: Annotated[
        str | None, _option("token", "TOKEN", "Use the token that actors have.")
    ] = None,
    tls: UseTls = False,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    tls_client_ca: TlsClientCa = None,
    allow_unauthenticated: AllowUnauthenticated = False,
    exit_when_finished: ExitWhenFinished = False,
    metrics: Metrics = None,
    log_format: LogFormat = "text",
) -> None:
    """Choose actions for the actors of a run with actor.inference=central."""
    context.obj.begin_role("inference", log_format, metrics)
    client = roles.connect(replay, token, tls, tls_ca, tls_cert, tls_key)
    from ..replay.access import Access

    flags = {"batch_size": batch_size, "deadline_seconds": deadline_seconds, "max_bytes": max_bytes}
    settings = {key: value for key, value in flags.items() if value is not None}
    access = Access(token, None, tls_cert, tls_key, tls_client_ca, allow_unauthenticated)
    allowed = allow_import or []
    roles.inference(context.obj, client, settings, listen, access, allowed, exit_when_finished)


@app.command()
def feed(
    context: typer.Context,
    dataset: Annotated[
        str, typer.Argument(metavar="DATASET", help="Name a Minari folder or a local id.")
    ],
    replay: Replay,
    token: Token = None,
    tls: UseTls = False,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    exit_when_finished: ExitWhenFinished = False,
    metrics: Metrics = None,
    log_format: LogFormat = "text",
) -> None:
    """Send a dataset's episodes, in the place of an actor."""
    context.obj.begin_role("feeder", log_format, metrics)
    client = roles.connect(replay, token, tls, tls_ca, tls_cert, tls_key)
    roles.feed(context.obj, client, dataset, exit_when_finished)


@app.command()
def learner(
    context: typer.Context,
    replay: Replay,
    source: Source = None,
    env: Env = None,
    steps: Steps = None,
    seed: Seed = None,
    out: Out = None,
    resume: Resume = False,
    assignments: Assignments = None,
    token: Token = None,
    tls: UseTls = False,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    resume_or_start: Annotated[
        bool, _option("resume-or-start", None, "Resume if --out has a checkpoint, else start.")
    ] = False,
    check: Annotated[
        bool, _option("check", None, "Only check the settings, the folder and the device.")
    ] = False,
    metrics: Metrics = None,
    log_format: LogFormat = "text",
) -> None:
    """Train on batches from replay, and publish weights. Under torchrun, be one rank."""
    from ..launch.folders import can_resume, source_for, working_folder
    from ..learner.placement import find_placement

    place = find_placement()
    context.obj.begin_role("learner", log_format, metrics, place.local_rank)
    flags = {"env.id": env, **_parse_numbers(steps=steps, seed=seed)}
    is_writer = place.rank == 0 and not check
    with working_folder(out, is_writer, resume, context.obj.stop) as folder:
        resume = resume or (resume_or_start and can_resume(folder))
        raw = gather(source_for(source, folder, resume), flags, assignments or [])
        if check:
            roles.check_learner(context.obj, raw, folder, resume)
            return
        client = roles.connect(replay, token, tls, tls_ca, tls_cert, tls_key)
        roles.learner(context.obj, client, raw, folder, resume, resume_or_start, replay)


@app.command()
def status(
    context: typer.Context,
    run: Annotated[str | None, typer.Argument(metavar="[RUN_DIR]")] = None,
    replay: Annotated[str | None, _REPLAY_OPTION] = None,
    as_json: AsJson = False,
    watch: Annotated[bool, _option("watch", None, "Go on until Ctrl-C.")] = False,
    token: Token = None,
    tls: UseTls = False,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Show the tables, actors and ranks of a running system, and what limits it."""
    from ..runs.folder import find_live
    from .status import show_ended, show_status

    folder = _readable(run, weights=False) if run else None
    if folder:
        if not (live := find_live(folder)):
            show_ended(folder, as_json)
            return
        replay = live.replay
        token = live.token or token
    if not replay:
        raise ConfigError("Name a run folder, or a server with --replay.")
    with roles.connect(replay, token, tls, tls_ca, tls_cert, tls_key) as client:
        show_status(client, as_json, watch, context.obj.stop, folder)


@app.command()
def report(folders: Annotated[list[str], typer.Argument(metavar="RUN_DIR...")]) -> None:
    """Write report.html, a page of one run, several or a sweep, into the first folder."""
    from ..runs.report import write_report

    print(write_report([_readable(folder, weights=False) for folder in folders]))


@app.command("eval")
def evaluate(
    context: typer.Context,
    folder: RunFolder,
    episodes: Episodes = 20,
    checkpoint: Which = "last",
    sample: Sample = False,
    held_out: Annotated[
        bool, _option("held-out", None, "Play Procgen levels that the run never saw.")
    ] = False,
    video: Annotated[
        Path | None, _option("video", "FILE", "Record one episode, as .gif or .mp4.")
    ] = None,
    max_steps: MaxSteps = 100_000,
    seed: EpisodeSeed = 0,
    assignments: Annotated[
        list[str] | None, _option("set", "KEY=VALUE", "Change a setting under env.")
    ] = None,
    against: Annotated[
        str | None, _option("against", "random|RUN_DIR", "In a game, play each side against this.")
    ] = None,
    opening: Annotated[
        int | None,
        _option(
            "opening", "N", "Open with N random moves. Default: 1 if greedy against a run.", min=0
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Play episodes with a run's policy, taking its likeliest actions."""
    roles.evaluate(
        context.obj,
        as_json,
        folder=_readable(folder),
        checkpoint=checkpoint,
        episodes=episodes,
        max_steps=max_steps,
        greedy=not sample,
        held_out=held_out,
        seed=seed,
        video=video,
        against=against,
        opening=opening,
        changes=gather(None, {}, assignments or []),
    )


@app.command()
def export(
    context: typer.Context,
    folder: RunFolder,
    onnx: Annotated[Path, _option("onnx", "FILE", "Write the model here.")],
    checkpoint: Which = "last",
    policy: Annotated[
        str | None, _option("policy", "NAME", "Name a policy or its agent, in a game with several.")
    ] = None,
) -> None:
    """Write a run's greedy policy as a file that needs neither Headrace nor torch."""
    roles.export(context.obj, _readable(folder), checkpoint, onnx, policy)


@app.command()
def record(
    context: typer.Context,
    folder: RunFolder,
    out: Annotated[
        Path | None, _option("out", "DIR", "Write the dataset here. Default: RUN_DIR/dataset.")
    ] = None,
    episodes: Episodes = 100,
    checkpoint: Which = "last",
    sample: Sample = False,
    max_steps: MaxSteps = 100_000,
    seed: EpisodeSeed = 0,
) -> None:
    """Write episodes of a run's policy as a Minari dataset."""
    local = _readable(folder)
    roles.record(
        context.obj,
        folder=local,
        out=out or local / "dataset",
        checkpoint=checkpoint,
        episodes=episodes,
        max_steps=max_steps,
        greedy=not sample,
        seed=seed,
    )
