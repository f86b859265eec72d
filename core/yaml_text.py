"""Reads YAML, with errors that name the file and the line."""

from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from .errors import ConfigError


def parse_yaml(text: bytes | str, origin: str) -> Any:
    """YAML 1.2, in which 5e-4 is a number and a repeated key is an error."""
    try:
        return YAML(typ="safe", pure=True).load(text)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"Cannot read {origin}{line}: {error.problem}.") from None
    except (YAMLError, ValueError) as error:
        raise ConfigError(f"Cannot read {origin}: {' '.join(str(error).split())}.") from None
