"""Holds the settings that say how a table is read. They travel to feeders in the run spec."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from .settings import Settings


def _as_text(value: Any) -> Any:
    """Accepts a number, such as the name that pandas gives to a column that has none."""
    return str(value) if type(value) in (int, float) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


Text = Annotated[str, BeforeValidator(_as_text)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_as_list)]


class ColumnsConfig(Settings):
    """These settings name the columns of a table, which has one row for each step."""

    observations: Texts = ()
    """A row's observation is the vector of these columns of a table."""
    actions: Texts = ()
    """These columns hold the action that was taken on the row's observation."""
    reward: Text | None = None
    """This column holds the reward that followed the row's action. Cloning needs none."""
    episode: Text | None = None
    """The rows of one file that agree in this column are an episode. They may be interleaved."""
    time: Text | None = None
    """An episode's rows are sorted by this column, which holds numbers or ISO 8601 times.

    By default they keep the order of the file.
    """
    terminated: Text | None = None
    """This column is true, or 1, where the row's action ended the episode in a terminal state."""
    truncated: Text | None = None
    """This column is true, or 1, where the episode was cut short after the row's action."""
    missing: Texts = ()
    """These texts stand for a missing value, besides a blank, `NaN`, `NA`, `null` and the like."""
    decimal: Literal[".", ","] | None = None
    """Numbers have this decimal mark. By default it is the one with which all can be read."""
    encoding: Literal["utf-8", "utf-16", "latin-1"] = "utf-8"
    """A CSV file has this encoding."""

    def columns(self) -> "ColumnsConfig":
        """Returns these settings without those that a subclass adds."""
        return ColumnsConfig(**{name: getattr(self, name) for name in ColumnsConfig.model_fields})
