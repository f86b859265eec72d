"""What a bearer token may look like, and where else than in a variable it may stand."""

import os
import re
from pathlib import Path

from .errors import ConfigError

PUBLIC_TOKENS = ("public-learner-token", "public-actor-token")
"""The first release's compose file had these as its defaults."""


def read_token_files() -> None:
    """`NAME_FILE` stands in for a variable that is not set, as is usual in containers."""
    for name in ("HEADRACE_TOKEN", "HEADRACE_ACTOR_TOKEN"):
        if (path := os.environ.get(f"{name}_FILE")) and not os.environ.get(name):
            try:
                token = Path(path).read_text(errors="replace").strip()
            except OSError as error:
                raise ConfigError(f"Cannot read {name}_FILE, {path}: {error.strerror}.") from None
            check_token(token)
            os.environ[name] = token


def check_token(token: str | None) -> None:
    """Refuses a token that cannot be sent.

    gRPC metadata carries only printable ASCII. The message leaves the secret out.
    """
    if token is not None and not re.fullmatch(r"[!-~]{1,1024}", token):
        raise ConfigError("A token must be printable ASCII, with no spaces or line breaks.")
