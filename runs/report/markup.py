"""The page is built as a tree, in which a string can only ever be text."""

from xml.etree.ElementTree import Element

_COLOURS = 8  # as in style.css


def tag(name: str, /, *children: Element | str | None, **attributes: object) -> Element:
    """`name` is a tag and its classes, as in `p.note`. Children that are None are left out."""
    kind, *classes = name.split(".")
    element = Element(kind, {key.replace("_", "-"): str(v) for key, v in attributes.items()})
    if classes:
        element.set("class", " ".join(classes))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def colour(index: int) -> str:
    """The classes of the run with this index."""
    return f"run{index % _COLOURS}" + ".dashed" * (index // _COLOURS % 2)


def swatched(name: str, classes: str) -> Element:
    return tag(f"span.key.{classes}", name, title=name)
