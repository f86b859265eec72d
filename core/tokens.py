"""What a bearer token may look like."""

import re

from .errors import ConfigError


def check_token(token: str | None) -> None:
    """Refuses a token that cannot be sent.

    gRPC metadata carries only printable ASCII. The message leaves the secret out.
    """
    if token is not None and not re.fullmatch(r"[!-~]{1,1024}", token):
        raise ConfigError("A token must be printable ASCII, with no spaces or line breaks.")
