"""Shows a run's progress: a live bar on a terminal, plain lines anywhere else."""

import contextlib
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ..core.credentials import mask
from ..runs.progress import Progress, Summary

NO_PROGRESS_VARIABLE = "HEADRACE_LAUNCHER_NO_PROGRESS"
"""A parent that shows the progress itself, as in a notebook, sets this."""
_PLAIN_LINE_SECONDS = 5.0


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.2f}"


def _describe_score(state: Progress | Summary, prefix: str = "") -> str:
    """Describes how good the policy is: by its held-out loss, its rating or its mean return."""
    if state.held_out_loss is not None:
        return f"held-out loss {state.held_out_loss:.3g}"
    if state.rating is not None:
        return f"rating {round(state.rating):,}"
    return f"{prefix}return {_number(state.mean_return)}"


def _describe_metrics(progress: Progress) -> str:
    returns = ", ".join(f"{name} {_number(mean)}" for name, mean in progress.returns.items())
    by_policy = f" ({returns})" if returns else ""
    stage = f"  stage {progress.stage}" if progress.stage else ""
    return (
        f"{_describe_score(progress)}{by_policy}  {progress.steps_per_second:,.0f} steps/s  "
        f"queue {progress.queue_fill:.0%}  drops {progress.dropped:,}  "
        f"lag {progress.policy_lag:.1f}{stage}"
    )


class Display:
    def __init__(
        self, title: str, steps: int | None, log: Callable[[str], None] | None = None
    ) -> None:
        """Prepares the display. If `log` is given, it gets plain lines, even on a terminal."""
        self._title = title
        self._steps = steps
        self._say = log or say
        self._shown_limit: str | None = None
        self._console = Console(highlight=False)
        self._live = None
        if not log and sys.stdout.isatty() and not self._console.is_dumb_terminal:
            self._live = Live(console=self._console, auto_refresh=False)
        self._started = time.monotonic()
        self._last_line_at = math.inf if NO_PROGRESS_VARIABLE in os.environ else -math.inf

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
            self.show(Progress())
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._live.stop()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Gives the shell its cursor back for a while."""
        self._console.show_cursor(True)
        time.sleep(0.05)  # this lets the output thread write
        yield
        self._console.show_cursor(not self._live)

    def show(self, progress: Progress) -> None:
        seconds = int(time.monotonic() - self._started)
        limit = f"/{self._steps:,}" if self._steps else ""
        count = f"{progress.steps:,}{limit} steps  {seconds // 60}:{seconds % 60:02}"
        if self._live:
            row = Table.grid(padding=(0, 2))
            bar = ProgressBar(self._steps, progress.steps, width=24, pulse=not progress.steps)
            row.add_row(Text(self._title, style="bold"), bar, count)
            lines = (row, Text(_describe_metrics(progress)), Text(progress.diagnosis, style="dim"))
            with contextlib.suppress(OSError):  # a terminal that has gone must not stop the save
                self._live.update(Group(*lines), refresh=True)
        elif progress.steps and seconds - self._last_line_at >= _PLAIN_LINE_SECONDS:
            self._last_line_at = seconds
            self._say(f"{count}  {_describe_metrics(progress)}")
            if progress.limit != self._shown_limit:
                self._shown_limit = progress.limit
                self._say(progress.diagnosis)


def say(line: str, error: bool = False) -> None:
    """Prints a line. A closed pipe does not end the run."""
    with contextlib.suppress(OSError):
        print(mask(line), file=sys.stderr if error else sys.stdout, flush=True)


def describe_end(summary: Summary, folder: Path) -> str:
    saved = f"Saved {folder / summary.checkpoint}" if summary.checkpoint else "Nothing to save yet"
    return (
        f"Run ended: {summary.reason}.\n{summary.steps:,} steps in {summary.seconds:,.0f} s "
        f"({summary.steps_per_second:,.0f} steps/s), {_describe_score(summary, 'mean ')}.\n"
        + (f"{summary.diagnosis}\n" if summary.diagnosis else "")
        + f"{saved}."
    )


def describe_evaluation(result: dict[str, Any]) -> str:
    cut = f" {result['cut_short']} reached --max-steps." if result["cut_short"] else ""
    count = result["episodes"]
    partial = {
        k: f", in {round(v * count)} of {count} episodes" for k, v in result["info_share"].items()
    }
    info = "".join(f"\n  {k}: {mean:.4g}{partial.get(k, '')}" for k, mean in result["info"].items())
    info += "".join(f"\n  return of {k}: {v:.4g}" for k, v in result.get("policies", {}).items())
    own = result.get("unwrapped_return")
    if own is not None and not math.isclose(own, result["mean_return"], rel_tol=1e-6):
        cut += f" Before wrappers changed the rewards, the mean return was {_number(own)}."
    if "against" in result:
        moves = result["opening"]
        opening = f" Random first moves for each agent: {moves} (--opening)." if moves else ""
        return (
            f"Against {result['against']}: {result['wins']} wins, {result['draws']} draws and "
            f"{result['losses']} losses, with a mean return of {_number(result['mean_return'])}."
            f"{opening}{cut}"
            + "".join(f"\n  as {side}: {counts}" for side, counts in _by_side(result).items())
            + f"{info}\nFrom {result['checkpoint']}."
        )
    return (
        f"Mean return {_number(result['mean_return'])} "
        f"(standard deviation {_number(result['std_return'])}) "
        f"over {result['episodes']} {'greedy' if result['greedy'] else 'sampled'} episodes of "
        f"{result['env']['id']}.{cut}{info}\nFrom {result['checkpoint']}."
    )


def _by_side(result: dict[str, Any]) -> dict[str, str]:
    return {
        side: ", ".join(f"{count} {kind}" for kind, count in counts.items())
        for side, counts in result["sides"].items()
    }


def describe_recording(result: dict[str, Any]) -> str:
    return (
        f"Recorded {result['steps']:,} steps in {result['episodes']:,} episodes, with a mean "
        f"return of {_number(result['mean_return'])}.\nSaved {result['path']}."
    )
