"""Errors for optional dependencies that are not installed."""

import importlib.metadata
import importlib.util
import json
import shlex
import sys
from urllib.parse import urlparse
from urllib.request import url2pathname

from .errors import ConfigError


def install_command(extra: str) -> str:
    """Names the place that this copy came from, since Headrace is not in a package index."""
    origin = json.loads(
        importlib.metadata.distribution("headrace").read_text("direct_url.json") or "{}"
    )
    url = origin.get("url", "")
    target = [f".[{extra}]"]
    if "vcs_info" in origin:
        target = [f"headrace[{extra}] @ {origin['vcs_info']['vcs']}+{url}"]
    elif origin.get("dir_info", {}).get("editable"):
        target = ["-e", f"{url2pathname(urlparse(url).path)}[{extra}]"]
    elif url:
        target = [f"headrace[{extra}] @ {url}"]
    return shlex.join([sys.executable, "-m", "pip", "install", *target])


def require(module: str, purpose: str, command: str) -> None:
    if not importlib.util.find_spec(module):
        raise ConfigError(f"{purpose} is not installed. Install it with: {command}")


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if not importlib.util.find_spec(module):
            require(module, f"The {extra!r} extra ({module})", install_command(extra))


def require_environments() -> None:
    require_extra("actor", "gymnasium")


def require_video() -> None:
    require_extra("video", "imageio", "av")


def require_training() -> None:
    require_extra("train", "torch", "gymnasium", "safetensors", "tensorboardX")
