"""Writes frames to a GIF or an MP4 file."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..core.codec import Array
from ..core.errors import ConfigError
from ..core.files import atomic_path
from ..core.imports import require_video

log = logging.getLogger(__name__)

_FPS = 25
_MIN_SIDE = 256
_MAX_GIF_PIXELS = 250_000_000
"""A GIF needs this bound because it is held in memory until it is complete."""


@contextlib.contextmanager
def open_video(path: Path) -> Iterator["Video"]:
    """Yields a video, which replaces any earlier file only if the block succeeds."""
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise ConfigError(f"--video takes a name that ends in .gif or .mp4, not {path.name!r}.")
    if not path.parent.is_dir():
        raise ConfigError(f"Cannot write {path}: there is no such folder. Change --video.")
    require_video()
    with atomic_path(path) as partial, contextlib.closing(Video(partial)) as video:
        yield video


class Video:
    def __init__(self, path: Path) -> None:
        import imageio.v3

        self._is_gif = path.suffix.lower() == ".gif"
        self._pixels = 0
        plugin: Any = "pillow" if self._is_gif else "pyav"
        self._file: Any = imageio.v3.imopen(path, "w", plugin=plugin)
        if not self._is_gif:
            self._file.init_video_stream("libx264", fps=_FPS)

    def add(self, frame: Array) -> None:
        scale = max(1, _MIN_SIDE // min(frame.shape[:2]))
        frame = frame.repeat(scale, 0).repeat(scale, 1)
        self._pixels += frame.size // 3
        if not self._is_gif:  # the codec takes only even sides
            self._file.write_frame(frame[: frame.shape[0] // 2 * 2, : frame.shape[1] // 2 * 2])
        elif self._pixels <= _MAX_GIF_PIXELS:
            self._file.write(frame, is_batch=False, duration=1000 / _FPS, loop=0)

    def close(self) -> None:
        self._file.close()
        if self._is_gif and self._pixels > _MAX_GIF_PIXELS:
            log.warning("The GIF has only the start of this long episode. An MP4 would have all.")
