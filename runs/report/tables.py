"""The parts of the page that are words: heads, warnings and settings."""

import itertools
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from ..folder import WARNINGS
from ..progress import duration, figure, or_dash, whole
from .markup import colour, swatched, tag
from .run import RunRecord


def head(run: RunRecord) -> Element:
    outcome = run.outcome
    count = run.warning_count
    merit = {"return": or_dash(figure, outcome.mean_return)}
    figures = {
        **(merit if outcome.rating is None else {"rating": whole(outcome.rating)}),
        "steps": or_dash(whole, outcome.steps),
        "steps/s": or_dash(whole, outcome.steps_per_second),
        "time": or_dash(duration, outcome.seconds),
    }
    if outcome.reason:
        kind = "failed" if outcome.reason.startswith("failed") else "ended"
        state = tag(f"p.state.{kind}", f"Ended: {outcome.reason.removesuffix('.')}.")
    else:
        state = tag("p.state.open", "Not ended: it is still running, or it was killed.")
    warned = f"{count:,} warning" + "s" * (count > 1)
    return tag(
        f"article.{colour(run.index)}",
        tag("span.limit", f"limit: {outcome.limit}") if outcome.limit else None,
        tag("h2", run.name),
        tag("p.note", f"{run.environment} · {run.settings.get('algorithm.type', 'unknown')}"),
        tag("dl", *(tag("div", tag("dt", k), tag("dd", v)) for k, v in figures.items())),
        state,
        tag("p", outcome.diagnosis) if outcome.diagnosis else None,
        tag("a.warned", warned, href="#warnings") if count else None,
    )


def warnings(runs: Sequence[RunRecord]) -> list[Element]:
    content = []
    for run in filter(lambda run: run.warnings, runs):
        rows = [
            (or_dash(whole, w.steps), or_dash(duration, w.seconds), w.kind or "", w.message)
            for w in run.warnings
        ]
        content.append(tag("h3", swatched(run.name, colour(run.index))))
        if run.warning_count > len(rows):
            note = f"The last {len(rows)} of {run.warning_count:,}. All are in {WARNINGS}."
            content.append(tag("p.note", note))
        content.append(table("warnings", ("steps", "time", "kind", "message"), rows))
    return content or [tag("p.note", "None.")]


def settings(runs: Sequence[RunRecord]) -> list[Element]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    values = {key: [run.settings.get(key, "\N{EN DASH}") for run in runs] for key in keys}
    differing = [(key, *each) for key, each in values.items() if len(set(each)) > 1]
    shared = {key: each[0] for key, each in values.items() if len(set(each)) == 1}
    content = []
    if differing:
        names = [swatched(run.name, colour(run.index)) for run in runs]
        content += [tag("h3", "Different"), table("different", ("setting", *names), differing)]
    if len(runs) > 1:
        content.append(tag("h3", "The same in every run"))
    groups = itertools.groupby(sorted(shared, key=_group), _group)
    lists = (
        tag("dl", *(tag("div", tag("dt", key), tag("dd", shared[key])) for key in group))
        for _, group in groups
    )
    return [*content, tag("div.settings", *lists)]


def _group(key: str) -> str:
    return key.partition(".")[0] if "." in key else ""


def table(
    kind: str, headings: Iterable[Element | str], rows: Iterable[Iterable[Element | str]]
) -> Element:
    top = tag("thead", tag("tr", *(tag("th", heading) for heading in headings)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div.scrolls", tag(f"table.{kind}", top, body))
