"""`headrace status` shows a running system's tables, actors and ranks, and what limits it."""

import contextlib
import dataclasses
import json
import time
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ..client import Client, DeadlineError
from ..client.fleet import Fleet, Member, fetch_status
from ..core.errors import ConfigError, format_bytes
from ..core.protocol import fill_ratio
from ..core.stopping import POLL_SECONDS, Stop
from ..core.vitals import ACTOR_ACTIVITIES, RANK_ACTIVITIES
from ..learner.diagnosis import diagnose
from ..runs.folder import CONFIG, METRICS, Row, find_live, read_rows, read_summary
from ..runs.progress import format_number, or_dash
from ..runs.sweeps import describe_ranking, read_plan, read_sweep_runs, score_of

_PERIOD_SECONDS = 2.0
_TIMEOUT_SECONDS = 5.0
_MAX_ACTORS = 16
_MAX_SETTINGS = 8
_RUN_METRICS = ("steps", "updates", "stage", "mean_return", "policy_lag", "rating")


def show_status(
    client: Client, as_json: bool, watch: bool, stop: Stop, folder: Path | None = None
) -> None:
    """Prints the status once or, with `watch`, every few seconds until `stop` is requested.

    If replay does not answer and the run in `folder` is no longer live, prints how that run ended.
    """
    console = Console(highlight=False)
    is_live = watch and not as_json and console.is_terminal
    with Live(console=console, auto_refresh=False) if is_live else contextlib.nullcontext() as live:
        while not stop:
            try:
                status = _status_of(fetch_status(client, _TIMEOUT_SECONDS, by_producer=True))
            except DeadlineError as error:
                if folder and not find_live(folder):
                    show_ended(folder, as_json)
                    return
                if not watch:
                    raise
                status = {"error": str(error)}
            if as_json:
                print(json.dumps(status), flush=True)
            elif live:
                live.update(Group(*_render(status)), refresh=True)
            else:
                console.print(Group(*_render(status)))
            if not watch:
                return
            end = time.monotonic() + _PERIOD_SECONDS
            while not stop and time.monotonic() < end:
                time.sleep(POLL_SECONDS)


def show_ended(folder: Path, as_json: bool) -> None:
    """Prints the status of a run that no process on this machine is training, from its folder."""
    if folder.is_dir() and read_plan(folder):
        _show_sweep(folder, as_json)
        return
    if not (folder / CONFIG).is_file():
        raise ConfigError(f"No run has begun in {folder}: it has no {CONFIG}.")
    last: Row = {}
    for row in read_rows(folder / METRICS):
        last = row
    summary = read_summary(folder)
    text = "The run is not going on here, and left no summary. It was killed, or is elsewhere."
    is_finished = False
    if summary and summary.steps >= last.get("steps", 0):
        text = f"The run has ended: {summary.reason}."
        is_finished = summary.outcome == "finished"
    status = {"diagnosis": text, "finished": is_finished, "limit": None, "warnings": {}}
    status |= {name: last.get(name) for name in _RUN_METRICS}
    status |= {"actors_wanted": 0, "shards": {}, "tables": {}, "ranks": [], "actors": []}
    if as_json:
        print(json.dumps(status), flush=True)
    else:
        Console(highlight=False).print(Group(*_render(status)))


def _show_sweep(folder: Path, as_json: bool) -> None:
    """Prints how far each of a sweep's runs is, and the ranking so far."""
    runs: list[dict[str, Any]] = []
    for run in read_sweep_runs(folder).values():
        last = deque(read_rows(folder / run.name / METRICS), maxlen=1)
        state = "running" if find_live(folder / run.name) else run.state
        score = score_of(folder / run.name) if state == "finished" else None
        steps = last[0]["steps"] if last else 0
        runs.append({"name": run.name, "state": state, "steps": steps, "score": score})
    ranking = describe_ranking(folder, _MAX_SETTINGS)
    if as_json:
        print(json.dumps({"sweep": str(folder), "runs": runs, "ranking": ranking}), flush=True)
        return
    table = Table("run", "state", "steps", "score", box=None)
    for each in runs:
        numbers = (or_dash(format_number, each[key]) for key in ("steps", "score"))
        table.add_row(Text(each["name"], overflow="fold"), each["state"], *numbers)
    lines = (Text(line) for line in ranking)
    title = Text(f"{folder} is a sweep, of which {len(runs)} runs have begun.")
    Console(highlight=False).print(Group(title, table, *lines))


def _status_of(fleet: Fleet) -> dict[str, Any]:
    """Returns the status as `--json` prints it. The text view is rendered from the same dict."""
    limit, text, wanted = diagnose(fleet)
    rank_zeros = [rank for rank in fleet.ranks if rank.values.get("rank") == 0]
    rank_zero = min(rank_zeros, key=lambda rank: rank.age_seconds, default=None)
    run = {name: rank_zero.values.get(name) if rank_zero else None for name in _RUN_METRICS}
    tables = {}
    for name, table in fleet.tables.items():
        tables[name] = dataclasses.asdict(table) | {"fill": fill_ratio(table)}
    return {
        "limit": limit,
        "diagnosis": text,
        "actors_wanted": wanted,
        "warnings": rank_zero.warnings if rank_zero else {},
        "finished": fleet.is_finished,
        **run,
        "shards": {k: view and dataclasses.asdict(view) for k, view in fleet.shards.items()},
        "tables": tables,
        "ranks": [_member_status(rank) for rank in fleet.ranks],
        "actors": [_member_status(actor) for actor in fleet.actors],
    }


def _member_status(member: Member) -> dict[str, Any]:
    heartbeat = {"heartbeat_age_seconds": member.age_seconds, "silent": member.is_silent}
    return {**member.values, "name": member.name, **heartbeat}


def _render(status: dict[str, Any]) -> Iterator[RenderableType]:
    if "error" in status:
        yield _printable(status["error"], "red")
        return
    yield _printable(status["diagnosis"], "bold")
    yield from (_printable(f"Warning: {text}", "yellow") for text in status["warnings"].values())
    if status["steps"] is not None:
        specs = dict(zip(_RUN_METRICS, (",.0f", ",.0f", ".0f", ",.2f", ".1f", ",.0f"), strict=True))
        del specs["rating" if status["rating"] is None else "mean_return"]
        yield "  ".join(
            f"{key.replace('_', ' ')} {_cell(status, key, spec)}" for key, spec in specs.items()
        )
    for build in (_shard_table, _replay_table, _producer_table, _rank_table, _actor_table):
        table = build(status)
        if table.rows:
            yield from ("", table)


def _shard_table(status: dict[str, Any]) -> Table:
    grid = _new_table("shard", "busy", "memory")
    for address, view in status["shards"].items():
        cells = ["no answer"]
        if view:
            cells = [f"{view['busy_share']:.0%}", format_bytes(view["memory_bytes"])]
        grid.add_row(_printable(address), *cells)
    return grid


def _replay_table(status: dict[str, Any]) -> Table:
    counts = ("accepted", "delivered", "queued", "out_with_readers")
    grid = _new_table("table", "fill", "used", *counts[:3], "out", "dropped")
    for name, table in status["tables"].items():
        used = f"{format_bytes(table['used_bytes'])}/{format_bytes(table['max_bytes'])}"
        dropped = ", ".join(f"{count:,} {reason}" for reason, count in table["dropped"].items())
        cells = (f"{table['fill']:.0%}", used, *(f"{table[key]:,}" for key in counts))
        grid.add_row(_printable(name), *cells, _printable(dropped or "0"))
    return grid


def _producer_table(status: dict[str, Any]) -> Table:
    """Lists the outside simulators that have lost the most before it could be sent."""
    grid = _new_table("simulator", "trajectories", "unsent")
    accounts = (pair for table in status["tables"].values() for pair in table["producers"].items())
    losses = [(own["dropped"].get("unsent", 0), name, own["accepted"]) for name, own in accounts]
    for unsent, name, accepted in sorted(losses, reverse=True)[:_MAX_ACTORS]:
        if unsent:
            grid.add_row(_printable(name), f"{accepted:,}", f"{unsent:,}")
    return grid


def _rank_table(status: dict[str, Any]) -> Table:
    grid = _new_table("rank", "steps/s", *RANK_ACTIVITIES, "GPU", "GPU memory", "heard")
    for rank in status["ranks"]:
        grid.add_row(
            _printable(f"{_cell(rank, 'rank', '.0f')} {rank['name']}"),
            _cell(rank, "steps_per_second", ",.0f"),
            *(_cell(rank, f"time/{activity}", ".0%") for activity in RANK_ACTIVITIES),
            _cell(rank, "gpu_utilization", ".0%"),
            _cell(rank, "gpu_memory_bytes", "bytes"),
            _heartbeat_age(rank),
        )
    return grid


def _actor_table(status: dict[str, Any]) -> Table:
    """Lists the actors. If there are too many, it keeps the silent ones and the slowest."""
    grid = _new_table("actor", "steps/s", "inference", "env", "full", "sending", "other", "heard")
    actors = status["actors"]
    if (more := len(actors) - _MAX_ACTORS) > 0:
        actors = sorted(actors, key=lambda a: (not a["silent"], a.get("steps_per_second", 0)))
        grid.caption = f"and {more:,} faster ones: see --json"
    for actor in actors[:_MAX_ACTORS]:
        shares = (_cell(actor, f"time/{activity}", ".0%") for activity in ACTOR_ACTIVITIES)
        rate = _cell(actor, "steps_per_second", ",.0f")
        grid.add_row(_printable(actor["name"]), rate, *shares, _heartbeat_age(actor))
    return grid


def _new_table(*headers: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold", padding=(0, 1))
    for index, header in enumerate(headers):
        table.add_column(header, justify="right" if index else "left", overflow="fold")
    return table


def _cell(values: Mapping[str, Any], key: str, spec: str) -> str:
    if (value := values.get(key)) is None:
        return "-"
    return format_bytes(value) if spec == "bytes" else format(value, spec)


def _heartbeat_age(member: dict[str, Any]) -> Text:
    return Text(f"{member['heartbeat_age_seconds']:.0f} s", "red" if member["silent"] else "")


def _printable(text: str, style: str = "") -> Text:
    """Returns text from another process such that markup and control codes have no effect."""
    return Text("".join(c if c.isprintable() else "?" for c in text), style)
