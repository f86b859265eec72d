"""Puts the page together."""

import importlib.resources
from collections.abc import Sequence
from xml.etree.ElementTree import tostring

from . import tables
from .markup import tag
from .run import RunRecord
from .sections import chart_sections

_NOTHING_FETCHED = "default-src 'none'; style-src 'unsafe-inline'"
_HOW_TO_READ = (
    "Charts run over environment steps unless they say otherwise. Where a point stands for several "
    "updates, the line is their mean, and the shade reaches their lowest and highest. A legend "
    "gives the last value, or for time the share of the whole run. ▼ marks a warning."
)


def render_page(runs: Sequence[RunRecord]) -> str:
    sections = {heading: content for heading, content in chart_sections(runs).items() if content}
    guide = tag("p.note", _HOW_TO_READ if sections else "No update has been logged yet.")
    sections |= {"Warnings": tables.warnings(runs), "Settings": tables.settings(runs)}
    style = importlib.resources.files(__package__).joinpath("style.css").read_text("utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_NOTHING_FETCHED),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{', '.join(run.name for run in runs)} · Headrace report"),
        tag("style", style),
    )
    links = (tag("a", heading, href=f"#{_anchor(heading)}") for heading in sections)
    main = tag(
        "main",
        tag("div.heads", *map(tables.head, runs)),
        *(tag("section", tag("h2", h), *content, id=_anchor(h)) for h, content in sections.items()),
    )
    header = tag("header", tag("h1", "Headrace report"), tag("nav", *links))
    page = tag("html", head, tag("body", header, main, tag("footer", guide)), lang="en")
    # A folder's name need not be valid UTF-8, and encoding replaces what is not.
    return f"<!doctype html>\n{tostring(page, 'utf-8', 'html').decode()}\n"


def _anchor(heading: str) -> str:
    return heading.split()[0].strip(",").lower()
