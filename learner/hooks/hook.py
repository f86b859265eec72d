"""The interface of all that happens between updates."""

from collections.abc import Iterable
from typing import Any

Metrics = dict[str, Any]
"""Numbers by name, or None for one that is not known."""


class Hook:
    """Hooks are called in their order. One that is on every rank may use collectives."""

    def after_update(self, metrics: Metrics) -> None:
        """What it adds to `metrics`, later hooks see."""

    def finish(self) -> None:
        """The run has reached its limit, its target or the end of its data."""

    def close(self, reason: str) -> None:
        """However the run ended. By now the other ranks may be gone."""


def close_all(hooks: Iterable[Hook], reason: str) -> None:
    """Closes each, even after one has failed. The later ones get that failure as the reason."""
    failure = None
    for hook in hooks:
        try:
            hook.close(f"failed: {failure}" if failure else reason)
        except Exception as error:
            failure = failure or error
    if failure:
        raise failure
