"""Defines the commands and their flags. Each imports what it needs, so that --help stays quick."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.errors import ConfigError
from ..core.protocol import read_token_files
from ..core.settings import parse_yaml
from ..experiment.sources import gather, presets
from . import roles

if TYPE_CHECKING:
    from ..replay.access import SimulatorAccess

app = typer.Typer(
    help="Headrace trains reinforcement learning agents. To try it, run `headrace train "
    "cartpole`.\n\nThe commands replay, actor, learner, inference and feed each start "
    "one part of a run that spans several machines. On one machine, train starts "
    "them for you.",
    epilog="An environment variable can stand in for any flag of a command. For example, "
    "HEADRACE_MAX_BYTES sets --max-bytes.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _option(name: str, metavar: str | None, text: str, **limits: Any) -> Any:
    """Returns a flag that the environment variable `HEADRACE_<NAME>` can also set."""
    variable = f"HEADRACE_{name.upper().replace('-', '_')}"
    return typer.Option(
        f"--{name}", metavar=metavar, help=text, envvar=variable, show_envvar=False, **limits
    )


Source = Annotated[
    str | None,
    typer.Argument(
        metavar="[PRESET | FILE.yaml]",
        help="Read the settings from this YAML file, or from one of the presets: "
        f"{', '.join(presets())}.",
    ),
]
Env = Annotated[
    str | None,
    _option(
        "env",
        "ID",
        "Train on the environment with this id, such as CartPole-v1, my_module:MyEnv-v0 "
        "or procgen:starpilot.",
    ),
]
Steps = Annotated[
    str | None,
    _option("steps", "N", "Stop after this many environment steps, such as 50000 or 1e6."),
]
Seed = Annotated[
    str | None,
    _option("seed", "N", "Seed the initial weights and the environments with this number."),
]
Out = Annotated[
    str | None,
    _option(
        "out",
        "DIR|URL",
        "Write the run's checkpoints and metrics to this folder, or to a URL such as "
        "s3://bucket/run. The default is a new folder in runs/.",
    ),
]
Resume = Annotated[
    bool, _option("resume", None, "Continue the run in --out from its last checkpoint.")
]
Assignments = Annotated[
    list[str] | None,
    _option(
        "set",
        "KEY=VALUE",
        "Change any setting, as in --set algorithm.gamma=0.9. You can repeat this flag, "
        "and it overrides the file and the other flags.",
    ),
]
_REPLAY_OPTION = _option(
    "replay",
    "HOST:PORT[,...]",
    "Connect to the replay server at this address. If it has several shards, separate "
    "their addresses with commas.",
)
Replay = Annotated[str, _REPLAY_OPTION]
Metrics = Annotated[
    str | None,
    _option(
        "metrics",
        "HOST:PORT",
        "Serve Prometheus metrics (/metrics) and health checks (/healthz and /readyz) at "
        "this address.",
    ),
]
LogFormat = Annotated[
    str, _option("log-format", "FORMAT", "Write the log in this format, which is text or json.")
]
ExitWhenFinished = Annotated[
    bool,
    _option(
        "exit-when-finished",
        None,
        "Exit when the run has finished. Without this flag, the process waits for the next run.",
    ),
]
AsJson = Annotated[
    bool, _option("json", None, "Print the result as JSON, for another program to read.")
]
Token = Annotated[
    str | None,
    _option(
        "token",
        "TOKEN",
        "Authenticate to the replay server with this token. Prefer the environment "
        "variable, because other users can read a command line.",
    ),
]
UseTls = Annotated[
    bool, _option("tls", None, "Connect with TLS. Each of the other --tls flags also turns it on.")
]
TlsCa = Annotated[
    Path | None,
    _option(
        "tls-ca",
        "FILE",
        "Verify the server's certificate against the certificate authority in this file.",
    ),
]
TlsCert = Annotated[
    Path | None,
    _option("tls-cert", "FILE", "Identify this process with the TLS certificate in this file."),
]
TlsKey = Annotated[
    Path | None, _option("tls-key", "FILE", "Read the private key of --tls-cert from this file.")
]
TlsClientCa = Annotated[
    Path | None,
    _option(
        "tls-client-ca",
        "FILE",
        "Accept only clients whose certificate was signed by the certificate authority in "
        "this file.",
    ),
]
Listen = Annotated[
    str,
    _option("listen", "HOST:PORT", "Accept connections at this address. Port 0 picks a free port."),
]
AllowUnauthenticated = Annotated[
    bool,
    _option(
        "allow-unauthenticated",
        None,
        "Accept connections from other machines without asking for a token. Anyone who "
        "can reach the port can then use the server.",
    ),
]
AllowImport = Annotated[
    list[str] | None,
    _option(
        "allow-import",
        "MODULE",
        "Let this process import the module if the run names it, as for your own "
        "environment or network. You can repeat this flag.",
    ),
]
SimulatorToken = Annotated[
    str | None,
    _option(
        "simulator-token",
        "TOKEN",
        "Require this token of outside simulators. Its variable is safer than this flag.",
    ),
]
SimulatorTlsCert = Annotated[
    Path | None,
    _option(
        "simulator-tls-cert",
        "FILE",
        "Use TLS with outside simulators, and present this certificate.",
    ),
]
SimulatorTlsKey = Annotated[
    Path | None, _option("simulator-tls-key", "FILE", "Use this key for --simulator-tls-cert.")
]
SimulatorTlsClientCa = Annotated[
    Path | None,
    _option(
        "simulator-tls-client-ca",
        "FILE",
        "Require simulators to have certificates from this authority.",
    ),
]
RunFolder = Annotated[
    str, typer.Argument(metavar="RUN_DIR", help="Load the policy from this run's folder or URL.")
]
Episodes = Annotated[int, _option("episodes", "N", "Play this many episodes.", min=1)]
Which = Annotated[
    str,
    _option(
        "checkpoint",
        "WHICH",
        "Load this checkpoint, which is last, best, or the number of steps at which one was saved. "
        "With auto, it is the best if an evaluation has judged that, and otherwise the last.",
    ),
]
Sample = Annotated[
    bool,
    _option("sample", None, "Sample actions as in training, instead of taking the likeliest ones."),
]
MaxSteps = Annotated[
    int, _option("max-steps", "N", "Cut an episode short after this many steps.", min=1)
]
EpisodeSeed = Annotated[
    int, _option("seed", "N", "Seed the episodes with this number.", min=0, max=2**63 - 1)
]


def _parse_numbers(**flags: str | None) -> dict[str, Any]:
    """Parses flags as YAML. A `null` stays text and is refused later, as None means not given."""
    parsed = {key: text and parse_yaml(text, f"--{key}") for key, text in flags.items()}
    return {key: flags[key] if value is None else value for key, value in parsed.items()}


def _readable(location: str, weights: bool = True) -> Path:
    from ..runs.remote import readable

    return readable(location, weights)


def _simulator_access(
    token: str | None, cert: Path | None, key: Path | None, client_ca: Path | None
) -> "SimulatorAccess":
    from ..replay.access import SimulatorAccess

    return SimulatorAccess(token or None, None, cert, key, client_ca)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"headrace {version('headrace')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version of Headrace and exit.", callback=_print_version
        ),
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
    actors: Annotated[
        str | None,
        _option(
            "actors",
            "N",
            "Start this many actor processes, each with its own environments. With a dataset, "
            "they read its episodes instead. The default is 1.",
        ),
    ] = None,
    learners: Annotated[
        str | None,
        _option(
            "learners",
            "N",
            "Start this many learner processes, which share each batch. The default is 1.",
        ),
    ] = None,
    seed: Seed = None,
    out: Out = None,
    resume: Resume = False,
    assignments: Assignments = None,
    simulator_token: SimulatorToken = None,
    simulator_tls_cert: SimulatorTlsCert = None,
    simulator_tls_key: SimulatorTlsKey = None,
    simulator_tls_client_ca: SimulatorTlsClientCa = None,
    metrics: Metrics = None,
) -> None:
    """Train an agent on this machine.

    Name a preset or a YAML file of settings, or an environment with --env. The command starts a
    replay server, a learner and actors, shows their progress, and saves the run in a folder. Ctrl-C
    saves a checkpoint and stops.
    """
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
        access = _simulator_access(
            simulator_token, simulator_tls_cert, simulator_tls_key, simulator_tls_client_ca
        )
        roles.train(context.obj, raw, folder, resume, bool(metrics), access)


@app.command()
def sweep(
    context: typer.Context,
    location: Annotated[
        str,
        _option("out", "DIR", "Write a folder for each run, and report.html, into this folder."),
    ],
    source: Source = None,
    env: Env = None,
    steps: Steps = None,
    assignments: Assignments = None,
    seeds: Annotated[
        int | None,
        _option(
            "seeds",
            "N",
            "Train each combination of settings with this many seeds. The default is 3, or 1 "
            "with --search.",
            min=1,
        ),
    ] = None,
    grid: Annotated[
        list[str] | None,
        _option(
            "grid",
            "KEY=A,B",
            "Try each of these values of a setting, as in --grid algorithm.gamma=0.9,0.99. "
            "Repeat this flag to try every combination.",
        ),
    ] = None,
    search: Annotated[
        list[str] | None,
        _option(
            "search",
            "KEY=LOW..HIGH",
            "Let Optuna choose a setting's value from this range, or from a list such as "
            "KEY=A,B. You can repeat this flag.",
        ),
    ] = None,
    trials: Annotated[
        int | None,
        _option(
            "trials",
            "N",
            "Try this many combinations of settings with --search. The default is 20.",
            min=1,
        ),
    ] = None,
    jobs: Annotated[
        int | None,
        _option(
            "jobs",
            "N",
            "Train this many runs at once. The default is as many as fit on this machine.",
            min=1,
            max=1024,
        ),
    ] = None,
    resume: Annotated[
        bool,
        _option(
            "resume",
            None,
            "Fail if --out holds no sweep to continue, instead of starting a new one.",
        ),
    ] = False,
) -> None:
    """Train with several seeds and settings, and compare them.

    If a sweep is interrupted, run the same command again to continue it.
    """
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
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="[FILE.yaml]",
            help="Set up the tables from this file of settings, which should be the learner's.",
        ),
    ] = None,
    listen: Listen = "127.0.0.1:50051",
    max_bytes: Annotated[
        str | None,
        _option(
            "max-bytes",
            "SIZE",
            "Hold at most this much data, such as 64MB or 1GiB. The default is 256MB.",
        ),
    ] = None,
    on_full: Annotated[
        str | None,
        _option(
            "on-full",
            "POLICY",
            "Choose what a full table does. The choices are "
            "block (writers wait), drop-oldest, drop-newest, drop-lowest-priority and "
            "fair-share.",
        ),
    ] = None,
    snapshot_dir: Annotated[
        Path | None,
        _option(
            "snapshot-dir",
            "DIR",
            "Save the tables in this folder from time to time, and restore them from it at "
            "the start.",
        ),
    ] = None,
    assignments: Assignments = None,
    token: Annotated[
        str | None,
        _option(
            "token",
            "TOKEN",
            "Require a token from clients, and give full access to those with this one. The "
            "learner needs it.",
        ),
    ] = None,
    actor_token: Annotated[
        str | None,
        _option(
            "actor-token",
            "TOKEN",
            "Also accept this token, which only lets a client write trajectories and fetch "
            "weights. Give it to actors.",
        ),
    ] = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    tls_client_ca: TlsClientCa = None,
    allow_unauthenticated: AllowUnauthenticated = False,
    exit_when_finished: ExitWhenFinished = False,
    metrics: Metrics = None,
    log_format: LogFormat = "text",
) -> None:
    """Start a replay server, which links actors to a learner.

    It holds the actors' trajectories in tables until the learner samples them, and the learner's
    newest weights for the actors.
    """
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
        str | None,
        _option(
            "inference",
            "HOST:PORT",
            "Get actions from the inference server at this address, if the run sets "
            "actor.inference to central.",
        ),
    ] = None,
    allow_import: AllowImport = None,
    token: Token = None,
    tls: UseTls = False,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    exit_when_finished: ExitWhenFinished = False,
    listen: Annotated[
        str | None,
        _option(
            "listen",
            "HOST:PORT",
            "Listen for outside simulators here, in place of the run's env.listen.",
        ),
    ] = None,
    share_port: Annotated[
        bool,
        _option(
            "share-port",
            None,
            "Let other actors on this machine listen at the same port, and share the simulators.",
        ),
    ] = False,
    simulator_token: SimulatorToken = None,
    simulator_tls_cert: SimulatorTlsCert = None,
    simulator_tls_key: SimulatorTlsKey = None,
    simulator_tls_client_ca: SimulatorTlsClientCa = None,
    metrics: Metrics = None,
    log_format: LogFormat = "text",
) -> None:
    """Start an actor, which collects experience for a run.

    It gets the run's settings and weights from the replay server, steps the environments, and sends
    the trajectories back.
    """
    context.obj.begin_role("actor", log_format, metrics)
    client = roles.connect(replay, token, tls, tls_ca, tls_cert, tls_key)
    if simulator_token and simulator_token == token:
        raise ConfigError("--simulator-token must differ from --token, which can fetch weights.")
    access = _simulator_access(
        simulator_token, simulator_tls_cert, simulator_tls_key, simulator_tls_client_ca
    )
    port = roles.SimulatorPort(listen, share_port, access)
    roles.actor(context.obj, client, allow_import or [], exit_when_finished, inference, port=port)


@app.command()
def inference(
    context: typer.Context,
    replay: Replay,
    listen: Listen = "127.0.0.1:50052",
    batch_size: Annotated[
        str | None,
        _option(
            "batch-size",
            "N",
            "Put at most this many observations into one forward pass. The default is 1024.",
        ),
    ] = None,
    deadline_seconds: Annotated[
        str | None,
        _option(
            "deadline-seconds",
            "S",
            "Let a request wait this many seconds for others to join its batch. The default "
            "is 0.002.",
        ),
    ] = None,
    max_bytes: Annotated[
        str | None,
        _option(
            "max-bytes",
            "SIZE",
            "Hold at most this much data in waiting requests. The default is 256MB.",
        ),
    ] = None,
    allow_import: AllowImport = None,
    token: Annotated[
        str | None,
        _option(
            "token",
            "TOKEN",
            "Authenticate to the replay server with this token, and require the same one from "
            "actors.",
        ),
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
    """Start a server that chooses actions for all actors.

    A run uses it if it sets actor.inference to central, so that one device runs the policy.
    """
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
        str,
        typer.Argument(
            metavar="DATASET",
            help="Read this table, folder or Minari dataset, as the learner's `dataset` says.",
        ),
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
    """Send a dataset's episodes to a replay server.

    This command takes the place of an actor in a run that trains on a dataset.
    """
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
        bool,
        _option(
            "resume-or-start",
            None,
            "Continue the run in --out if it has a checkpoint, and otherwise start a new one.",
        ),
    ] = False,
    check: Annotated[
        bool,
        _option(
            "check",
            None,
            "Check the settings, the folder and the device, and exit without training.",
        ),
    ] = False,
    metrics: Metrics = None,
    log_format: LogFormat = "text",
) -> None:
    """Start a learner, which trains on a replay server's data.

    It publishes new weights for the actors, and writes the run's folder. Under torchrun, each
    process is one rank of the learner.
    """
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
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN_DIR]", help="Show the run in this folder.")
    ] = None,
    replay: Annotated[str | None, _REPLAY_OPTION] = None,
    as_json: AsJson = False,
    watch: Annotated[
        bool, _option("watch", None, "Keep showing the newest status until you press Ctrl-C.")
    ] = False,
    token: Token = None,
    tls: UseTls = False,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Show how a run is doing, and what limits its speed.

    Name the run's folder, or its replay server with --replay.
    """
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
def report(
    folders: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN_DIR...", help="Report on the runs or the sweep in these folders."
        ),
    ],
) -> None:
    """Write an HTML report of one run, several runs or a sweep.

    The report is report.html, in the first folder that you name.
    """
    from ..runs.report import write_report

    print(write_report([_readable(folder, weights=False) for folder in folders]))


@app.command("eval")
def evaluate(
    context: typer.Context,
    folder: RunFolder,
    episodes: Episodes = 20,
    checkpoint: Which = "auto",
    sample: Sample = False,
    held_out: Annotated[
        bool, _option("held-out", None, "Play Procgen levels that the run was never trained on.")
    ] = False,
    video: Annotated[
        Path | None,
        _option(
            "video",
            "FILE",
            "Record a video of one episode in this file, whose name ends in .gif or .mp4.",
        ),
    ] = None,
    max_steps: MaxSteps = 100_000,
    seed: EpisodeSeed = 0,
    assignments: Annotated[
        list[str] | None,
        _option(
            "set",
            "KEY=VALUE",
            "Change a setting of the environment, as in --set env.args.g=5. You can repeat "
            "this flag.",
        ),
    ] = None,
    against: Annotated[
        str | None,
        _option(
            "against",
            "random|RUN_DIR",
            "In a game, play each side in turn against random moves, or against the policy of "
            "another run.",
        ),
    ] = None,
    opening: Annotated[
        int | None,
        _option(
            "opening",
            "N",
            "Make this many of each agent's first moves random, so that the games differ. The "
            "default is 1 against another run without --sample, and otherwise 0.",
            min=0,
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Play episodes with a trained policy, and print its return.

    The policy takes its likeliest actions, unless you give --sample.
    """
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
def serve(
    context: typer.Context,
    folder: RunFolder,
    listen: Listen = "127.0.0.1:50060",
    checkpoint: Which = "auto",
    follow: Annotated[
        bool,
        _option(
            "follow", None, "Switch to each new best or last checkpoint, while the run trains."
        ),
    ] = False,
    sample: Sample = False,
    policy: Annotated[
        str | None,
        _option(
            "policy", "NAME", "In a game with several policies, name one of them or its agent."
        ),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        _option(
            "set",
            "KEY=VALUE",
            "Change env.max_simulators, env.max_steps_per_second, env.timeout_seconds, "
            "actor.device or actor.threads.",
        ),
    ] = None,
    simulator_token: SimulatorToken = None,
    simulator_tls_cert: SimulatorTlsCert = None,
    simulator_tls_key: SimulatorTlsKey = None,
    simulator_tls_client_ca: SimulatorTlsClientCa = None,
    metrics: Metrics = None,
    log_format: LogFormat = "text",
) -> None:
    """Answer outside simulators with a run's policy, taking its likeliest actions.

    Simulators call it as they call the actors of a run with env.id: remote, so their code does not
    change. It records nothing.
    """
    context.obj.begin_role("serve", log_format, metrics)
    roles.serve(
        context.obj,
        location=folder,
        checkpoint=checkpoint,
        follows=follow,
        greedy=not sample,
        policy=policy,
        listen=listen,
        access=_simulator_access(
            simulator_token, simulator_tls_cert, simulator_tls_key, simulator_tls_client_ca
        ),
        changes=gather(None, {}, assignments or []),
    )


@app.command()
def export(
    context: typer.Context,
    folder: RunFolder,
    onnx: Annotated[Path, _option("onnx", "FILE", "Write the ONNX model to this file.")],
    checkpoint: Which = "auto",
    policy: Annotated[
        str | None,
        _option(
            "policy",
            "NAME",
            "In a game with several policies, export the one with this name, or the one that "
            "plays this agent.",
        ),
    ] = None,
) -> None:
    """Export a trained policy as an ONNX model.

    The model takes the policy's likeliest actions, and runs without Headrace or PyTorch.
    """
    roles.export(context.obj, _readable(folder), checkpoint, onnx, policy)


@app.command()
def record(
    context: typer.Context,
    folder: RunFolder,
    out: Annotated[
        Path | None,
        _option("out", "DIR", "Write the dataset to this folder. The default is RUN_DIR/dataset."),
    ] = None,
    episodes: Episodes = 100,
    checkpoint: Which = "auto",
    sample: Sample = False,
    max_steps: MaxSteps = 100_000,
    seed: EpisodeSeed = 0,
) -> None:
    """Record a trained policy's episodes as a Minari dataset."""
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
