"""Groups a table's rows into episodes, and keeps them in a file from which any can be read.

The file has no name, so it is gone when its last reader ends, however that ends. A process hands
it to its children, and they need not parse the table again.
"""

import contextlib
import functools
import hashlib
import itertools
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from ..core.codec import Array
from ..core.columns import ColumnsConfig
from ..core.errors import ConfigError
from .tables import Column, TableFile, connect

log = logging.getLogger(__name__)

_BYTES_PER_CHUNK = 2_000_000
_LARGE_BYTES = 50_000_000
_MAX_STEPS = 1000
"""A longer episode is cut into parts, which bounds memory and lets the parts be shuffled."""
_FEW_EPISODES = 5
_PARTS_OF_FEW = 40
_MIN_PART_STEPS = 25
"""A log of a few episodes is cut into about 40 parts, so that a small share can be held out."""
_MIN_ROWS_FOR_TOTALS = 10

_EPISODE = np.dtype(
    [("start", "i8"), ("steps", "i4"), ("terminated", "?"), ("has_last_observation", "?")]
)


class Summary(BaseModel):
    """The summary describes a store. It follows the rows and the episodes in the store's file."""

    columns: list[Column]
    rows: int
    episodes: int = 0
    steps: int = 0
    lost: int = 0
    """This many rows are left out, because a value is missing."""
    first_lost: str = ""
    """These words lead to the first missing value."""
    low: list[float] = []
    high: list[float] = []
    is_whole: list[bool] = []
    """Each column has these extremes over all steps, and may hold only whole numbers."""


class StoredEpisode(NamedTuple):
    values: Array
    """The values, (steps + 1, columns), end with a row that holds only the last observation."""
    terminated: bool
    has_last_observation: bool


class TableStore:
    """A store holds the rows of some tables, sorted by file, episode and time."""

    def __init__(
        self, file: IO[bytes], summary: Summary, paths: tuple[Path, ...], config: ColumnsConfig
    ) -> None:
        self._file = file
        self.summary = summary
        self.is_inherited = False
        """This is true if another process made the store, and so has warned of its faults."""
        self._paths = paths
        self._config = config
        self._row = _row_type(len(summary.columns))

    def places(self, *settings: str) -> list[int]:
        """Returns where the columns that these settings name are among a row's values."""
        return [i for i, column in enumerate(self.summary.columns) if column.setting in settings]

    def episode(self, number: int) -> StoredEpisode:
        offset = self.summary.rows * self._row.itemsize + number * _EPISODE.itemsize
        start, steps, terminated, has_last = self._read(_EPISODE, offset, 1)[0].item()
        values = self._rows(start, steps + has_last)["values"]
        if not has_last:
            values = np.concatenate((values, values[-1:]))
        return StoredEpisode(values, terminated, has_last)

    def chunks(self, beyond: int = 0) -> Iterator[tuple[int, int, Array]]:
        """Yields each chunk's first row, its size, and its rows with up to `beyond` more."""
        size = _BYTES_PER_CHUNK // self._row.itemsize + 1
        for start in range(0, self.summary.rows, size):
            left = self.summary.rows - start
            yield start, min(size, left), self._rows(start, min(size + beyond, left))

    def where(self, row: Any, place: int) -> str:
        """Returns words that lead the user to one value of a row from `chunks`."""
        with connect() as database:
            table = TableFile(database, self._paths[row["file"]], self._config, "")
            return table.where(int(row["number"]), table.columns[place])

    def _rows(self, start: int, count: int) -> Array:
        return self._read(self._row, start * self._row.itemsize, count)

    def _read(self, kind: np.dtype[Any], offset: int, count: int) -> Array:
        return np.frombuffer(os.pread(self._file.fileno(), count * kind.itemsize, offset), kind)


def _row_type(columns: int) -> np.dtype[Any]:
    """Returns a row's type. Its `group` is the same as the last row's within one episode."""
    return np.dtype(
        [("values", "f4", (columns,)), ("file", "u4"), ("number", "u4"), ("group", "u4")]
    )


@functools.lru_cache(maxsize=4)
def open_store(paths: tuple[Path, ...], config: ColumnsConfig, setting: str) -> TableStore:
    """Returns the store that an ancestor of this process has made, or else makes it."""
    key = repr(([path.absolute() for path in paths], config))
    variable = f"_HEADRACE_TABLE_{hashlib.sha256(os.fsencode(key)).hexdigest()[:16]}"
    inherited = file = _inherited(os.environ.get(variable, ""))
    if not file:
        started = time.monotonic()
        if is_large := sum(path.stat().st_size for path in paths) > _LARGE_BYTES:
            log.info("Reading the table, which takes a while.")
        try:
            file = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the store)
            _write(file, paths, config, setting)
        except OSError as error:
            raise ConfigError(
                f"Cannot copy the table to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR "
                "to a folder with more room."
            ) from None
        if is_large:
            log.info("Read it in %.1f s.", time.monotonic() - started)
        link = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        os.environ[variable] = f"{link} {_identity(os.fstat(file.fileno()))}"
    end = file.seek(-8, os.SEEK_END)
    length = int.from_bytes(file.read(8))
    summary = Summary.model_validate_json(os.pread(file.fileno(), length, end - length))
    store = TableStore(file, summary, paths, config)
    store.is_inherited = bool(inherited)
    return store


def _identity(status: os.stat_result) -> str:
    return f"{status.st_dev}:{status.st_ino}:{status.st_mtime_ns}"


def _inherited(announced: str) -> IO[bytes] | None:
    """Opens the file that another process has announced, unless that is gone or /proc is."""
    link, _, identity = announced.partition(" ")
    with contextlib.suppress(OSError):
        if link and _identity(Path(link).stat()) == identity:
            return Path(link).open("rb")
    return None


def _write(file: IO[bytes], paths: tuple[Path, ...], config: ColumnsConfig, setting: str) -> None:
    summary = _write_rows(file, paths, config, setting)
    file.flush()
    store = TableStore(file, summary, paths, config)
    found = _find_episodes(store)
    first = np.empty(0, _EPISODE)
    while len(first) < _FEW_EPISODES and (more := next(found, None)) is not None:
        first = np.concatenate((first, more))
    most_steps = _MAX_STEPS
    if len(first) < _FEW_EPISODES:
        most_steps = min(most_steps, max(_MIN_PART_STEPS, summary.steps // _PARTS_OF_FEW))
    for episodes in itertools.chain([first], found):
        parts = _in_parts(episodes, most_steps)
        summary.episodes += len(parts)
        file.write(parts.tobytes())
    text = summary.model_dump_json().encode()
    file.write(text + len(text).to_bytes(8))
    file.flush()


def _write_rows(
    file: IO[bytes], paths: tuple[Path, ...], config: ColumnsConfig, setting: str
) -> Summary:
    """Copies all rows. The summary that it returns counts only those."""
    with connect() as database:
        columns = TableFile(database, paths[0], config, setting).columns
    summary = Summary(columns=columns, rows=0)
    groups = 0
    with connect(len(columns)) as database:
        for index, path in enumerate(paths):
            table = TableFile(database, path, config, setting)
            if [c.entry for c in table.columns] != [c.entry for c in columns]:
                raise ConfigError(f"The lists in {path} have other lengths than in {paths[0]}.")
            totals = _Totals(table)
            label = None
            for numbers, labels, values in table.chunks():
                totals.add(numbers, values)
                is_new = np.concatenate(([labels[0] != label], labels[1:] != labels[:-1]))
                rows = np.empty(len(numbers), _row_type(len(columns)))
                with np.errstate(over="ignore"):
                    rows["values"] = values
                rows["file"], rows["number"], rows["group"] = (
                    index,
                    numbers,
                    groups + is_new.cumsum(),
                )
                file.write(rows.tobytes())
                label = labels[-1]
                groups += int(is_new.sum())
                summary.rows += len(rows)
            totals.check()
    return summary


class _Totals:
    """This class refuses a spreadsheet's last row of sums, which would pass for a wild step."""

    def __init__(self, table: TableFile) -> None:
        self._table = table
        self._count = 0
        self._sums = np.zeros(len(table.columns))
        self._last_row = 0
        self._last = self._sums

    def add(self, numbers: Array, values: Array) -> None:
        is_finite = np.isfinite(values)
        self._count += len(values)
        self._sums = self._sums + values.sum(0, where=is_finite)
        numbers = numbers * is_finite.any(1)
        if numbers.max() > self._last_row:
            self._last_row, self._last = int(numbers.max()), values[numbers.argmax()]

    def check(self) -> None:
        is_sum = np.isclose(2 * self._last, self._sums, rtol=1e-3, atol=0)
        is_telling = np.isfinite(self._last) & (self._last != 0)
        if (
            self._count >= _MIN_ROWS_FOR_TOTALS
            and is_telling.sum() > 1
            and is_sum[is_telling].all()
        ):
            cell = self._table.where(self._last_row, self._table.columns[is_telling.argmax()])
            raise ConfigError(f"{cell} is the sum of its column. Remove this row of totals.")


def _find_episodes(store: TableStore) -> Iterator[Array]:
    """Yields the episodes that end in each chunk, and completes the store's summary.

    A row is a step if it has all its values. An episode is a run of steps in one group, which a
    missing value or an end flag breaks. The row after it may give its last observation.
    """
    summary = store.summary
    seen, acted = store.places("observations"), store.places("actions")
    needed = store.places("observations", "actions", "reward")
    low = np.full(len(summary.columns), np.inf)
    high, is_whole = -low, np.ones(len(low), np.bool_)
    open_start = None
    was_closed = False
    for first, size, rows in store.chunks(beyond=2):
        is_finite = np.isfinite(rows["values"])
        flags = is_finite & (rows["values"] != 0)
        is_step = is_finite[:, needed].all(1)
        is_terminal = flags[:, store.places("terminated")].any(1)
        is_flagged = flags[:, store.places("terminated", "truncated")].any(1)
        has_next = _of_next(is_finite[:, seen].all(1)) & (_of_next(rows["group"]) == rows["group"])
        next_is_final = has_next & _of_next(~is_finite[:, acted].any(1))
        # A flag may stay on for several steps. The row after those begins another episode.
        has_next &= ~is_flagged | _of_next(is_flagged) | next_is_final
        goes_on = is_step & has_next & _of_next(is_step)

        steps = rows["values"][:size][is_step[:size]]
        low = np.minimum(low, steps.min(0, initial=np.inf, where=np.isfinite(steps)))
        high = np.maximum(high, steps.max(0, initial=-np.inf, where=np.isfinite(steps)))
        is_whole &= (steps == np.rint(steps)).all(0)
        summary.steps += len(steps)

        # A last row with no action is how a log gives an episode's last observation.
        is_end = is_flagged | (_of_next(rows["group"]) != rows["group"])
        is_closed = is_step & next_is_final & (is_flagged | _of_next(is_end))
        is_lost = ~is_step[:size] & ~np.concatenate(([was_closed], is_closed[: size - 1]))
        was_closed = is_closed[size - 1]
        if is_lost.any() and not summary.lost:
            row = int(is_lost.argmax())
            summary.first_lost = store.where(rows[row], needed[is_finite[row, needed].argmin()])
        summary.lost += int(is_lost.sum())

        follows = np.concatenate(([open_start is not None], goes_on[: size - 1]))
        starts = first + np.flatnonzero(is_step[:size] & ~follows)
        starts = starts if open_start is None else np.concatenate(([open_start], starts))
        lasts = np.flatnonzero((is_step & ~goes_on)[:size])
        open_start = int(starts[-1]) if goes_on[size - 1] else None
        episodes = np.empty(len(lasts), _EPISODE)
        episodes["start"] = starts[: len(lasts)]
        episodes["steps"] = first + lasts + 1 - episodes["start"]
        episodes["terminated"] = (is_terminal | (next_is_final & _of_next(is_terminal)))[lasts]
        episodes["has_last_observation"] = has_next[lasts]
        yield episodes
    summary.low, summary.high = (
        np.nan_to_num(each, posinf=0, neginf=0).tolist() for each in (low, high)
    )
    summary.is_whole = is_whole.tolist()


def _of_next(values: Array) -> Array:
    """Returns each row's next value. The last row gets zero, or false."""
    return np.concatenate((values[1:], np.zeros(1, values.dtype)))


def _in_parts(episodes: Array, most_steps: int) -> Array:
    """Cuts each long episode into equal parts, of which all but the last are truncated."""
    counts = -(-episodes["steps"] // most_steps)
    parts = np.repeat(episodes, counts)
    count = np.repeat(counts, counts)
    index = np.arange(len(parts)) - np.repeat(counts.cumsum() - counts, counts)
    begin, end = (parts["steps"].astype(np.int64) * place // count for place in (index, index + 1))
    parts["start"] += begin
    parts["steps"] = end - begin
    parts["terminated"] &= index == count - 1
    parts["has_last_observation"] |= index < count - 1
    return parts
