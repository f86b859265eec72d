"""How the tensors of several policies, and of the pool, share one file."""

from collections.abc import Mapping
from typing import Any

ASIDE = ":"
"""Begins the name of what is stored beside the policies, and is no part of one."""


def under(prefix: str, state: Mapping[str, Any]) -> dict[str, Any]:
    """One policy's part of a state, without its prefix."""
    own = (name for name in state if name.startswith(prefix) and not name.startswith(ASIDE))
    return {name.removeprefix(prefix): state[name] for name in own}
