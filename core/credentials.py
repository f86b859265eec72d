"""Keeps passwords and tokens out of the files and pages that people pass around.

A stored setting holds a placeholder such as `<secret-1a2b3c4d>` where the secret was. The secret
itself is in one file of the run's folder, which only its owner can read.
"""

import contextlib
import json
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .errors import ConfigError
from .files import write_atomically

SECRETS = "headrace-secrets.json"
_MASK = "***"
_PLACEHOLDER = re.compile(r"<secret-[0-9a-f]{8}>")
_PASSWORD_NAME = re.compile(r"(?i)(password|passwd|passphrase|pwd|authorization)$")
_TOKEN_NAME = re.compile(r"(?i)(token|secret|auth|(api|secret|access|private|account)[_-]?key)$")
_TOKEN = re.compile(r"[\w.~+/=:-]{8,}")
"""A token must match this too, since games also have "tokens": short ones, or like `<pad>`."""
_IN_TEXT = re.compile(
    r"(://[^\s/:@]{0,256}:)(?!\d+/)(\S{1,1024})(?=@)"  # user:PASSWORD@host, but not host:port/
    r"|(https?://)([^\s/:@]{1,1024})(?=@)"  # TOKEN@host
    r"|((?:password|passwd|pwd|secret|token|signature|api[_-]?key|[?&](?:sig|key))=)([^\s&;'\"]+)",
    re.IGNORECASE,
)


def _replace_in_text(text: str, replace: Callable[[Any], str]) -> str:
    def replace_match(match: re.Match[str]) -> str:
        before, secret = filter(None, match.groups())
        return before + replace(secret)

    return _IN_TEXT.sub(replace_match, text)


def _map_values(settings: Any, change: Callable[[str, Any], Any], key: str = "") -> Any:
    """Replaces each scalar in `settings` with the result of `change(dotted key, value)`."""
    if isinstance(settings, dict):
        prefix = f"{key}." if key else ""
        return {k: _map_values(v, change, f"{prefix}{k}") for k, v in settings.items()}
    if isinstance(settings, list):
        return [_map_values(item, change, key) for item in settings]
    return change(key, settings)


def _replace_secrets(settings: Any, replace: Callable[[Any], str]) -> Any:
    def change(key: str, value: Any) -> Any:
        if _PASSWORD_NAME.search(key) and type(value) in (str, int) and value != "":
            return replace(value)
        if not isinstance(value, str):
            return value
        if _PLACEHOLDER.fullmatch(value) or (_TOKEN_NAME.search(key) and _TOKEN.fullmatch(value)):
            return replace(value)
        return _replace_in_text(value, replace)

    return _map_values(settings, change)


def mask(settings: Any) -> Any:
    """Returns settings, or a text, with `***` in place of each secret."""
    return _replace_secrets(settings, lambda _: _MASK)


def mask_message(text: str, settings: Any) -> str:
    """Masks a message from code that was given `settings`, and may quote their secrets."""
    found: list[str] = []

    def collect(secret: Any) -> str:
        found.append(str(secret))
        return _MASK

    _replace_secrets(settings, collect)
    for secret in sorted(found, key=len, reverse=True):
        text = text.replace(secret, _MASK)
    return str(mask(text))


def hide(settings: Any, folder: Path) -> Any:
    """Returns settings with placeholders, and first adds their secrets to the folder's file.

    Placeholders are random and never reassigned, so none can send a secret to the wrong host.
    """
    stored = _read(folder)
    known = dict(stored)

    def placeholder_for(secret: Any) -> str:
        if _PLACEHOLDER.fullmatch(str(secret)):
            return str(secret)
        names = (name for name, value in known.items() if value == secret)
        name = next(names, f"<secret-{secrets.token_hex(4)}>")
        known[name] = secret
        return name

    hidden = _replace_secrets(settings, placeholder_for)
    if known != stored:
        write_atomically(folder / SECRETS, json.dumps(known, indent=2) + "\n", mode=0o600)
    return hidden


def reveal(settings: Any, folder: Path) -> Any:
    """Returns settings with the folder's secrets filled in. Unknown placeholders stay."""

    def change(_: str, value: Any) -> Any:
        if not (isinstance(value, str) and _PLACEHOLDER.search(value)):
            return value
        with contextlib.suppress(PermissionError):  # it is another user's run
            known = _read(folder)
            in_text = _PLACEHOLDER.sub(lambda match: str(known.get(match[0], match[0])), value)
            return known.get(value, in_text)
        return value

    return _map_values(settings, change)


def check_revealed(settings: Any) -> None:
    """Raises ConfigError for a setting whose secret is not on this machine."""

    def check(key: str, value: Any) -> None:
        if isinstance(value, str) and _PLACEHOLDER.search(value):
            raise ConfigError(
                f"{key} holds a password or token, which stayed in {SECRETS} where the run was "
                "trained. Give the setting again, with --set or your YAML file."
            )

    _map_values(settings, check)


def _read(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / SECRETS).read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise ConfigError(f"{folder / SECRETS} is damaged. Mend it, or move it away.") from None
