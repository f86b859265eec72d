"""Puts a page together."""

import base64
import hashlib
import importlib.resources
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element, tostring

from . import tables
from .markup import tag
from .run import RunRecord
from .sections import chart_sections

HOW_TO_USE = (
    "Point at a chart for its values, drag to zoom, and double-click to zoom out. Click a name to "
    "hide its line."
)
_HOW_TO_READ = (
    "Charts run over environment steps unless they say otherwise. Where a point stands for several "
    "updates, the line is their mean, and the shade reaches their lowest and highest. A legend "
    "gives the last value, or for time the share of the whole run. ▼ marks a warning. "
)


def render_runs(runs: Sequence[RunRecord]) -> str:
    sections = {heading: content for heading, content in chart_sections(runs).items() if content}
    guide = _HOW_TO_READ + HOW_TO_USE if sections else "No update has been logged yet."
    sections |= {"Warnings": tables.warnings(runs), "Settings": tables.settings(runs)}
    heads = tag("div.heads", *map(tables.head, runs))
    return render_page(", ".join(run.name for run in runs), heads, sections, guide)


def render_page(
    title: str, top: Element | None, sections: Mapping[str, Sequence[Element]], guide: str
) -> str:
    script = f"/* uPlot: {_read('uplot-licence.txt')} */\n{_read('uplot.js')}\n{_read('charts.js')}"
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Nothing is fetched, and no script runs but this one.
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} · Headrace report"),
        tag("style", _read("uplot.css") + _read("style.css")),
    )
    links = (tag("a", heading, href=f"#{_anchor(heading)}") for heading in sections)
    parts = (
        tag("section", tag("h2", h), *content, id=_anchor(h)) for h, content in sections.items()
    )
    body = tag(
        "body",
        tag("header", tag("h1", "Headrace report"), tag("nav", *links)),
        tag("main", top, *parts),
        tag("footer", tag("p.note", guide)),
        tag("script", script),
    )
    # A folder's name need not be valid UTF-8, and encoding replaces what is not.
    page = tostring(tag("html", head, body, lang="en"), "utf-8", "html").decode()
    return f"<!doctype html>\n{page}\n"


def _read(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text("utf-8")


def _anchor(heading: str) -> str:
    return heading.split()[0].strip(",").lower()
