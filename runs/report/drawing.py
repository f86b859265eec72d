"""What all charts share. Shapes stretch with the page, while text and strokes keep their size."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element

from .axes import Axis
from .markup import swatched, tag

_SIZE = 1000


def across(x: Axis, value: float) -> str:
    return f"{x.place(value):.2%}"


def outline(x: Axis, y: Axis, points: Iterable[tuple[float, float]]) -> str:
    """For the `points` of an SVG shape."""
    places = ((x.place(a) * _SIZE, (1 - y.place(b)) * _SIZE) for a, b in points)
    return " ".join(f"{left:.0f},{top:.0f}" for left, top in places)


def plot(
    title: str, x: Axis, y: Axis, shapes: Iterable[Element], overlays: Iterable[Element] = ()
) -> Element:
    """`shapes` are placed with `outline`, and `overlays` with `across`."""
    grid = []
    for value, text in y.ticks.items():
        top = f"{1 - y.place(value):.2%}"
        grid += [tag("line", x2="100%", y1=top, y2=top), tag("text.y", text, x=-8, y=top)]
    grid += [tag("text.x", text, x=across(x, v), y="100%", dy=18) for v, text in x.ticks.items()]
    stretched = tag("svg", *shapes, viewBox=f"0 0 {_SIZE} {_SIZE}", preserveAspectRatio="none")
    drawing = tag("svg", tag("g.grid", *grid), stretched, *overlays, role="img", aria_label=title)
    return tag("div.plot", drawing)


def legend_entry(name: str, classes: str, value: str) -> Element:
    return tag("li", swatched(name, classes), tag("b", value))


def card(title: str, note: str, drawing: Element, legend: Iterable[Element]) -> Element:
    caption = tag("figcaption", tag("h3", title), tag("span.note", note))
    return tag("figure", caption, drawing, tag("ul.legend", *legend))
