"""The interface of all that happens between updates."""

from collections.abc import Iterable
from typing import Any

Metrics = dict[str, Any]
"""Numbers by name, or None for one that is not known."""


class Hook:
    """A concern of the learner besides the update.

    Hooks are called in their order. One that is on every rank may use collectives.
    """

    def begin(self) -> None:
        """Is called once replay has answered, before the first update."""

    def after_update(self, metrics: Metrics) -> None:
        """Is called after each update. Later hooks see what it adds to `metrics`."""

    def finish(self) -> None:
        """Is called if the run reaches its limit, its target or the end of its data."""

    def close(self, reason: str) -> None:
        """Is called however the run ended. By then the other ranks may be gone."""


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
