"""Trains a run from Python, and evaluates, extends and exports it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.errors import ConfigError, HeadraceError
from ..core.imports import import_class, is_import_path
from ..core.objects import Objects, using
from ..core.settings import Count, NonNegativeInt, Raw, Settings, validate
from ..core.stopping import Ending
from ..experiment.config import read_loosely
from ..experiment.sources import assign, read_source
from ..launch.commands import Command, TrainCommand
from ..launch.display import NO_PROGRESS_VARIABLE
from ..launch.process import END
from ..runs.checkpoints import find_checkpoint, readable_states
from ..runs.folder import CHECKPOINTS, CONFIG, METRICS, read_rows, read_summary
from ..runs.remote import is_url, readable
from ..runs.report import write_report
from .children import run_job, run_to_end
from .extension import settings_for_more
from .hooks import HookRunner
from .notebook import LiveView, is_in_notebook, run_html
from .settings import (
    SettingsConverter,
    as_assignments,
    gathered,
    policy_labels,
    recall_objects,
    remember_objects,
    source_path,
    stored_labels,
)

if TYPE_CHECKING:
    from ..evaluation.policy import TrainedPolicy

Location = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """An `Evaluation` holds the result of `Run.evaluate`.

    Attributes:
        mean_return: The mean return. Against an opponent, it is that of the run's own side.
        std_return: The standard deviation of the returns.
        mean_length: The mean number of steps in an episode.
        episodes: The number of episodes.
        unwrapped_return: The mean return by the environment's own rewards, if a wrapper may change
            them, and otherwise None.
        wins: In a game against an opponent, the number of episodes won, and otherwise None.
        draws: Likewise, the number of episodes drawn.
        losses: Likewise, the number of episodes lost.
        sides: The wins, draws and losses of each side, against an opponent.
        policies: The mean return of each policy, in a game with several and no opponent.
        returns: The return of each episode.
        info: The mean of each number in the last `info` of the episodes that had it.
        info_share: The share of the episodes that had a key of `info`, for each that some lacked.
        cut_short: The number of episodes that reached `max_steps`.
        checkpoint: The folder of the checkpoint that played.
    """

    mean_return: float
    std_return: float
    mean_length: float
    episodes: int
    unwrapped_return: float | None = None
    wins: int | None = None
    draws: int | None = None
    losses: int | None = None
    sides: dict[str, dict[str, int]] = field(default_factory=dict)
    policies: dict[str, float] = field(default_factory=dict)
    returns: tuple[float, ...]
    info: dict[str, float]
    info_share: dict[str, float]
    cut_short: int
    checkpoint: Path

    def __repr__(self) -> str:
        shown = ("mean_return", "std_return", "unwrapped_return", "wins", "draws", "losses")
        values = {name: getattr(self, name) for name in (*shown, "mean_length")}
        words = (f"{name}={value:.6g}" for name, value in values.items() if value is not None)
        return f"Evaluation({', '.join(words)}, episodes={self.episodes})"


class _Episodes(Settings):
    episodes: Count
    max_steps: Count
    seed: NonNegativeInt


@dataclass(frozen=True, kw_only=True)
class Run:
    """A `Run` is a run folder together with the objects that it was trained with.

    `train` and `load_run` return one. In a notebook, it displays its learning curve.

    Attributes:
        folder: The run folder. For a run at a URL, it is the copy on this machine.
        reason: Why the run ended, in words.
        steps: The number of environment steps trained on, over all resumes.
        mean_return: The mean return of the last 100 training episodes, or None if none has ended.
    """

    folder: Path
    reason: str
    steps: int
    mean_return: float | None
    _location: str = field(default="", repr=False, compare=False)
    _objects: Objects = field(default_factory=Objects, repr=False, compare=False)
    _given_again: Raw = field(default_factory=dict, repr=False, compare=False)

    def __fspath__(self) -> str:
        return self._location or str(self.folder)

    def _readable(self, weights: bool = True) -> Path:
        return readable(os.fspath(self), weights)

    @property
    def metrics(self) -> list[dict[str, float]]:
        """The rows of `metrics.jsonl`, one for each update. `pandas.DataFrame` takes the list."""
        return list(read_rows(self._readable(weights=False) / METRICS))

    def evaluate(
        self,
        episodes: int = 20,
        *,
        checkpoint: str | int = "auto",
        greedy: bool = True,
        seed: int = 0,
        max_steps: int = 100_000,
        env: Any = None,
        video: Location | None = None,
        held_out: bool = False,
        against: Location | None = None,
        opening: int | None = None,
    ) -> Evaluation:
        """Plays episodes with the run's policy, in a child process, as `headrace eval` does.

        Args:
            episodes: How many episodes to play.
            checkpoint: "last", "best", a step count, or "auto" for the best if it was evaluated.
            greedy: Whether to take the likeliest actions. Otherwise they are sampled.
            seed: The seed of the episodes.
            max_steps: An episode is truncated after this many steps.
            env: Another environment with the same spaces, in any form that `train` takes, or
                changes such as `{"args": {"gravity": 5}}`. The run's own `args` and `wrappers`
                apply unless they are changed too.
            video: A `.gif` or `.mp4` file, to which one episode is written.
            held_out: Whether to play Procgen levels that the run never saw.
            against: The opponent in a game: "random", another `Run`, or the folder of a run or a
                checkpoint. After self-play, the default is "random".
            opening: How many of each agent's first moves are random. The default is 1 in greedy
                play against a run, and otherwise 0.

        Raises:
            ConfigError: If an argument cannot be used, or an object must be given again.
            HeadraceError: If the environment or the policy fails.
        """
        converter = SettingsConverter()
        folder = self._readable()
        converter.inherit(self._objects, stored_labels(folder))
        changes = [("env", self._given_again.get("env")), *converter.convert({"env": env})]
        numbers = converter.convert({"episodes": episodes, "max_steps": max_steps, "seed": seed})
        if opening is not None and opening < 0:
            raise ConfigError(f"`opening` counts moves, so it cannot be {opening}.")
        objects = converter.objects
        if against and against != "random":
            objects = _with_opponent(objects, against)
        result = run_job(
            "evaluate",
            objects,
            folder=folder,
            checkpoint=str(checkpoint),
            greedy=bool(greedy),
            assignments=as_assignments(changes),
            video=video and os.fspath(video),
            held_out=bool(held_out),
            against=against and os.fspath(against),
            opening=opening,
            **dict(validate(_Episodes, dict(numbers))),
        )
        known = {each.name: result[each.name] for each in fields(Evaluation) if each.name in result}
        known["checkpoint"] = Path(known["checkpoint"])
        return Evaluation(**known)

    def train_more(self, steps: int, *, hooks: Sequence[Any] = (), **settings: Any) -> "Run":
        """Trains on from the last checkpoint, in the same folder, and returns the longer run.

        Whatever else ended the run is lifted: `updates`, `target_return`, `eval.target_return`,
        `eval.patience` and `dataset.epochs`. A schedule of the learning rate or of `clip` that
        would have faded out runs again, from its start, over the new steps. Other schedules, such
        as that of exploration, keep their course.

        Args:
            steps: How many more environment steps to train on.
            hooks: The same as in `train`.
            **settings: Any settings to change, as in `train`.

        Raises:
            ConfigError: If a setting cannot be changed, or an object must be given again.
            HeadraceError: If the run fails.
        """
        more = validate(_MoreSteps, dict(SettingsConverter().convert({"steps": steps}))).steps
        folder = self._readable()
        state = find_checkpoint(folder, "last").state
        stored = read_loosely(read_source(str(folder / CONFIG)))
        changes = [*self._given_again.items(), *settings_for_more(stored, state, more).items()]
        longer = _train(None, settings, self, True, hooks, changes)
        return longer if is_url(os.fspath(self)) else replace(longer, folder=self.folder)

    def policy(
        self, *, checkpoint: str | int = "auto", device: str = "cpu", policy: str | None = None
    ) -> "TrainedPolicy":
        """Returns a trained `Policy` that acts in this process.

        Args:
            checkpoint: "last", "best", a step count, or "auto" for the best if it was evaluated.
            device: The torch device that runs the policy.
            policy: In a game with several policies, the name of one, or of an agent that it plays.

        Raises:
            ConfigError: If there is no such checkpoint or policy, or if the network or the
                algorithm must be given again.
        """
        from ..evaluation.policy import TrainedPolicy, restore_policy, select_policy

        saved = find_checkpoint(self._readable(), str(checkpoint))
        selected = select_policy(saved, policy, "`policy`")
        with using(self._objects):
            return TrainedPolicy(restore_policy(selected, device), selected.state.spec)

    def export_onnx(
        self, path: Location, *, checkpoint: str | int = "auto", policy: str | None = None
    ) -> Path:
        """Writes the greedy policy as an ONNX file, checks it, and returns its path.

        The file needs neither Headrace nor torch. Writing it needs the `onnx` extra.

        Args:
            path: The file to write.
            checkpoint: "last", "best", a step count, or "auto" for the best if it was evaluated.
            policy: In a game with several policies, the name of one, or of an agent that it plays.
        """
        options = {"checkpoint": str(checkpoint), "path": os.fspath(path), "policy": policy}
        run_job("export", self._objects, folder=self._readable(), **options)
        return Path(path)

    def record(
        self,
        out: Location | None = None,
        *,
        episodes: int = 100,
        checkpoint: str | int = "auto",
        greedy: bool = True,
        seed: int = 0,
        max_steps: int = 100_000,
    ) -> Path:
        """Writes episodes of the policy as a Minari dataset, and returns its folder.

        It needs the `datasets` extra.

        Args:
            out: The dataset's folder. The default is `dataset` in the run folder.
            episodes: How many episodes to record.
            checkpoint: "last", "best", a step count, or "auto" for the best if it was evaluated.
            greedy: Whether to take the likeliest actions. Otherwise they are sampled.
            seed: The seed of the episodes.
            max_steps: An episode is truncated after this many steps.
        """
        folder = self._readable()
        path = Path(out) if out else folder / "dataset"
        numbers = {"episodes": episodes, "max_steps": max_steps, "seed": seed}
        options = dict(validate(_Episodes, dict(SettingsConverter().convert(numbers))))
        options |= {"checkpoint": str(checkpoint), "greedy": bool(greedy)}
        run_job("record", self._objects, folder=folder, out=path, **options)
        return path

    def report(self, *others: Location) -> Path:
        """Writes `report.html`, a page with all charts, into the run folder, and returns its path.

        Args:
            *others: More runs or run folders, to compare with this one.
        """
        return write_report([readable(os.fspath(run), weights=False) for run in (self, *others)])

    def _repr_html_(self) -> str:
        return run_html(self._readable(weights=False))


class _MoreSteps(Settings):
    steps: Count


def _objects_of(run: Location, folder: Path) -> Objects:
    return run._objects if isinstance(run, Run) else recall_objects(folder)  # noqa: SLF001


def _with_opponent(objects: Objects, opponent: Location) -> Objects:
    """Adds the network and the algorithm of an opponent, which may have labels of their own."""
    folder = readable(os.fspath(opponent))
    if folder.absolute().parent.name == CHECKPOINTS:
        folder = folder.absolute().parent.parent
    known = _objects_of(opponent, folder).pickles
    pickles = dict(objects.pickles)
    for setting, label in policy_labels(folder):
        if label not in known or pickles.setdefault(label, known[label]) != known[label]:
            raise ConfigError(
                f"The opponent's {setting}, {label}, is unknown here, or differs from this run's "
                "object of that name. Give both the same one, with load_run(folder, "
                f"{setting.partition('.')[0]}=...), or train them with different names."
            )
    return Objects(pickles, objects.registrations)


def _absolute(location: Location) -> str:
    """Returns a URL, or a path that outlasts a change of the working directory."""
    text = os.fspath(location)
    return text if is_url(text) else str(Path(text).absolute())


def train(
    source: Location | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    out: Location | None = None,
    resume: bool = False,
    hooks: Sequence[Any] = (),
    **keywords: Any,
) -> Run:
    """Trains in child processes, and returns once the run has ended.

    ```python
    run = train(env=make_env, steps=50_000, algorithm="sac", out="run")
    ```

    `env` is an id, a class, an instance, or a function that returns an environment. A function
    with a parameter `num_envs` returns a vector environment. Wrappers, the network, the algorithm
    and loggers can be objects too, from a module, a script or a notebook's cell:

    ```python
    train(env={"id": MyEnv, "wrappers": [MyWrapper]}, network=MyNet, algorithm=MyAgent)
    ```

    The run works on copies of the objects as they are at this call, and its folder stores only
    their names. In a later process, give them again with the same keywords, unless they are
    classes in a module that can be imported.

    On KeyboardInterrupt, the run saves and ends before the exception propagates, and `load_run`
    opens it. A second interrupt gives up a slow save.

    Args:
        source: The name of a preset, or the path of a YAML file.
        settings: Values that override those of `source`, nested or by dotted key.
        out: The run folder, or a URL. The default is a new folder in `runs/`.
        resume: Whether to go on from the last checkpoint in `out`, up to the limit `steps`.
        hooks: Objects whose `after_update(metrics)` is called for each update, from a thread of
            this process. It may return True to stop the run. A hook's `close(reason)`, if it has
            one, is called at the end.
        **keywords: Any top-level setting, such as `env`, `steps`, `seed`, `algorithm`, `network`
            or `actor`. A group of settings is a dict.

    Raises:
        ConfigError: If the settings or the folder cannot be used.
        HeadraceError: If the run fails.
    """
    return _train(source_path(source), gathered(settings, keywords), out, resume, hooks, [])


def _train(
    source: str | None,
    settings: Mapping[str, Any],
    out: Location | None,
    resume: bool,
    hooks: Sequence[Any],
    first_changes: list[tuple[str, Any]],
) -> Run:
    converter = SettingsConverter()
    if isinstance(start := settings.get("start_from"), str | os.PathLike):
        labels = policy_labels(Path(start))
        earlier = _objects_of(start, Path(start)).only(label for _, label in labels)
        converter.inherit(earlier, labels)
    if resume and out:
        folder = _folder_to_resume(out)
        converter.inherit(_objects_of(out, folder), stored_labels(folder))
    assignments = as_assignments([*first_changes, *converter.convert(settings)])
    objects = converter.objects
    arguments = ["--resume"] if resume else []
    if out:
        arguments.append(f"--out={os.fspath(out)}")
    if source:
        arguments += ["--", source]
    hook_runner = HookRunner(hooks)
    view = LiveView()
    variables = {NO_PROGRESS_VARIABLE: "yes"} if is_in_notebook() else {}

    def listen(command: Command, kind: str, value: Any) -> None:
        if kind == "logging":
            view.folder = value[0]
            hook_runner.start(*value)
        elif kind == "progress" and hook_runner.asks_to_stop:
            command.child.send(END)

    ending = "interrupted"
    try:
        command = run_to_end(
            lambda: TrainCommand(arguments, assignments, variables), objects, listen, view.refresh
        )
        if not (summary := command.summary):
            raise HeadraceError(f"The run {command.exit_description}, and left no summary.")
        ending = str(summary.reason)
    except HeadraceError as error:
        ending = str(Ending.failed(error))
        raise
    except KeyboardInterrupt as interrupt:
        if view.folder and readable_states(view.folder):
            place = os.fspath(out or view.folder)
            interrupt.add_note(f"The run is saved. To use it, call load_run({place!r}).")
        raise
    finally:
        if view.folder:
            remember_objects(view.folder, objects)
        view.close()
        hook_runner.close(ending)
    return Run(
        folder=command.folder,
        reason=ending,
        steps=summary.steps,
        mean_return=summary.mean_return,
        _location=_absolute(out or command.folder),
        _objects=objects,
    )


def _folder_to_resume(out: Location) -> Path:
    try:
        return readable(os.fspath(out), weights=False)
    except ConfigError:  # nothing was uploaded yet, but the launcher may have a local copy
        return Path(os.devnull)


def load_run(
    folder: Location,
    *,
    env: Any = None,
    network: Any = None,
    algorithm: Any = None,
    loggers: Any = None,
) -> Run:
    """Opens a run that has a checkpoint, whether it was trained from Python or by a command.

    A run folder stores no code. So in a later process, give again whatever `train` got as an
    object, unless it was a class in a module that can be imported. A policy needs only the network
    and the algorithm. An id that your script registered must be registered before this call.

    Args:
        folder: The run's folder, or its URL.
        env: The environment, or a dict with `id` and `wrappers`, as `train` takes it.
        network: The network's class or function.
        algorithm: The agent's class.
        loggers: The loggers' classes, which only `Run.train_more` needs.

    Raises:
        ConfigError: If the folder holds no checkpoint.
    """
    local = readable(os.fspath(folder))
    if not (states := readable_states(local)):
        find_checkpoint(local, "last")  # raises, and says why
    labels = stored_labels(local)
    converter = SettingsConverter()
    converter.inherit(_objects_of(folder, local), labels)
    given = {"env": env, "network": network, "algorithm": algorithm, "loggers": loggers}
    for key in ("network", "algorithm"):
        if isinstance(path := given[key], str) and is_import_path(path):
            given[key] = import_class(path, object, key)
    given_again = assign({}, converter.convert({k: v for k, v in given.items() if v is not None}))
    counters = states[max(states)].counters
    summary = read_summary(local)
    has_ended = summary and summary.steps == counters.steps
    return Run(
        folder=local,
        reason=str(summary.reason) if summary and has_ended else "it has not ended, or was killed",
        steps=counters.steps,
        mean_return=counters.mean_return,
        _location=_absolute(folder),
        _objects=converter.objects,
        _given_again=given_again,
    )


def load_policy(
    run_folder: Location,
    *,
    checkpoint: str | int = "auto",
    device: str = "cpu",
    policy: str | None = None,
    network: Any = None,
    algorithm: Any = None,
) -> "TrainedPolicy":
    """Returns a run's trained `Policy`. It is short for `load_run(...).policy(...)`.

    Args:
        run_folder: The run's folder, or its URL.
        checkpoint: "last", "best", a step count, or "auto" for the best if it was evaluated.
        device: The torch device that runs the policy.
        policy: In a game with several policies, the name of one, or of an agent that it plays.
        network: The network's class or function, if another process gave it to `train`.
        algorithm: The agent's class, if another process gave it to `train`.

    Raises:
        ConfigError: If the run has no such checkpoint or policy, or an object must be given again.
    """
    run = load_run(run_folder, network=network, algorithm=algorithm)
    return run.policy(checkpoint=checkpoint, device=device, policy=policy)
