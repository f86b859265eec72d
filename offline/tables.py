"""Streams the named columns of a CSV or Parquet file as numbers, with DuckDB.

Paths and settings reach DuckDB as parameters, and columns go by their position, so no text of the
user's is ever part of a query.
"""

import contextlib
import csv
import functools
import glob
import gzip
import itertools
import re
import tempfile
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..core.codec import Array
from ..core.columns import ColumnsConfig
from ..core.errors import ConfigError, suggest
from ..core.imports import require_extra

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, DuckDBPyRelation

_SEPARATORS = (",", ";", "\t", "|")
_MAX_ROWS_ABOVE_HEADER = 200
_MISSING = ("", "-", "--", "na", "n/a", "null", "none", "<na>", "#n/a", "#div/0!", "#value!")
_CELLS_PER_CHUNK = 500_000
_MEMORY_MB = 160
_MEMORY_MB_PER_COLUMN = 1
_NUMERIC = r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|BOOLEAN|DECIMAL\(.*\)"

# `number` gives NaN for a missing value, and NULL for any other text that is no number.
_MACROS = r"""
CREATE MACRO tidy(cell) AS trim(replace(replace(cell, chr(8722), '-'), chr(160), ' '));
CREATE MACRO with_point(cell) AS CASE
    WHEN regexp_full_match(tidy(cell), '[-+]?[1-9]\d{0,2}([, ]\d{3})+(\.\d*)?')
    THEN regexp_replace(tidy(cell), '[, ]', '', 'g')::DOUBLE
    ELSE try_cast(tidy(cell) AS DOUBLE) END;
CREATE MACRO with_comma(cell) AS CASE
    WHEN regexp_full_match(tidy(cell), '[-+]?[1-9]\d{0,2}([. ]\d{3})+(,\d*)?')
    THEN replace(regexp_replace(tidy(cell), '[. ]', '', 'g'), ',', '.')::DOUBLE
    WHEN NOT contains(cell, '.') THEN try_cast(replace(tidy(cell), ',', '.') AS DOUBLE) END;
CREATE MACRO number(cell, has_comma) AS CASE
    WHEN cell IS NULL OR list_contains(getvariable('missing'), cell) THEN 'NaN'::DOUBLE
    ELSE coalesce(
        CASE WHEN NOT has_comma THEN try_cast(cell AS DOUBLE)
             WHEN NOT contains(cell, '.') THEN try_cast(replace(cell, ',', '.') AS DOUBLE) END,
        CASE WHEN list_contains(getvariable('missing'), lower(tidy(cell))) THEN 'NaN'::DOUBLE END,
        CASE WHEN has_comma THEN with_comma(cell) ELSE with_point(cell) END,
        try_cast(trim(cell) AS BOOLEAN)::DOUBLE) END;
CREATE MACRO seconds(cell) AS coalesce(
    CASE WHEN regexp_matches(cell, '^\s*\d{4}\D') THEN epoch(try_cast(cell AS TIMESTAMPTZ)) END,
    CASE WHEN regexp_matches(cell, '^\s*\d+:') THEN epoch(try_cast(cell AS INTERVAL)) END);
"""


@contextlib.contextmanager
def connect(columns: int = 0) -> Iterator["DuckDBPyConnection"]:
    """Yields a database that downloads nothing, and sorts on disk what its memory cannot hold."""
    require_extra("datasets", "duckdb", "pyarrow")
    import duckdb

    with tempfile.TemporaryDirectory(prefix="headrace-") as scratch:
        settings: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "enable_external_file_cache": False,
            "memory_limit": f"{_MEMORY_MB + _MEMORY_MB_PER_COLUMN * columns}MB",
            "temp_directory": scratch,
            "threads": 1,  # each further one would need as much memory again
        }
        with duckdb.connect(config=settings) as database:
            database.execute(f"SET enable_progress_bar = false; SET TimeZone = 'UTC'; {_MACROS}")
            yield database


def write_parquet(frame: Any, path: Path, setting: str) -> None:
    """Writes a DataFrame of pandas or Polars, or an Arrow table. A named index becomes columns."""
    if names := set(getattr(getattr(frame, "index", None), "names", ())) - {None}:
        frame = frame.reset_index(list(names - set(frame.columns)))
    with connect() as database:
        import duckdb

        try:
            database.execute("RESET memory_limit")  # it is in memory already
            database.register("frame", frame)
            database.table("frame").write_parquet(str(path))
        except duckdb.Error:
            raise ConfigError(
                f"{setting} takes a path or a DataFrame, and this {type(frame).__name__} cannot "
                "be read as one."
            ) from None


class Column(NamedTuple):
    """A column gives one number for each row. A Parquet column of lists counts as several."""

    setting: str
    """This setting names the column, as `observations` does."""
    name: str
    place: int
    """The place counts the file's columns from 0."""
    entry: int = 0
    """The entry counts the numbers of a list from 1. It is 0 for a plain column."""


class Chunk(NamedTuple):
    """A chunk holds N rows, sorted by episode and time."""

    rows: Array
    """Each row has this number in its file, (N,), which `TableFile.where` takes."""
    labels: Array
    """The rows of an episode have equal labels, (N,)."""
    values: Array
    """The values, (N, columns), are NaN where one is missing."""


class TableFile:
    """This class reads the named columns of one file. A database serves one at a time."""

    def __init__(
        self, database: "DuckDBPyConnection", path: Path, config: ColumnsConfig, setting: str
    ) -> None:
        self._database = database
        self._path = path
        self._config = config
        self._setting = setting
        missing = [*_MISSING, *config.missing, *(text.strip().lower() for text in config.missing)]
        self._set(path=glob.escape(str(path.absolute())), missing=missing, encoding=config.encoding)
        self._header_row = 0
        self._separator = ""
        """The separator is empty for a Parquet file."""
        with self._explaining():
            with path.open("rb") as file:
                magic = file.read(4)
            if magic == b"PK\x03\x04":
                raise ConfigError(f"{path} is a workbook or an archive. Save the table as CSV.")
            self._is_compressed = magic.startswith(b"\x1f\x8b")
            self._header, self._types = (
                self._open_parquet() if magic == b"PAR1" else self._open_csv()
            )
            if not (config.observations and config.actions):
                raise ConfigError(
                    f"{path} is a table, so name its columns in {setting}.observations and "
                    f"{setting}.actions. It has: {', '.join(map(repr, self._header[:50]))}."
                )
            named = [self._find(key, name) for key, name in self._named()]
            self._keys = {c.setting: c for c in named if c.setting in ("episode", "time")}
            values = (column for column in named if column.setting not in self._keys)
            self.columns = [entry for column in values for entry in self._entries(column)]
            """The values of each chunk come from these columns."""

    def _named(self) -> list[tuple[str, str]]:
        """Returns each column that the settings name, after the setting that names it."""
        config = self._config
        named = [(key, name) for key in ("observations", "actions") for name in dict(config)[key]]
        singles = ("reward", "terminated", "truncated", "episode", "time")
        return named + [(key, name) for key in singles if (name := dict(config)[key]) is not None]

    def _open_parquet(self) -> tuple[list[str], list[str]]:
        scan = "read_parquet(getvariable('path'))"
        described = self._database.sql(f"DESCRIBE FROM {scan}").fetchall()
        names = ", ".join(f"c{place}" for place in range(len(described)))
        self._source = f"(SELECT row_number() OVER () AS n, * FROM {scan} AS file({names}))"
        return [row[0] for row in described], [row[1] for row in described]

    def _open_csv(self) -> tuple[list[str], list[str]]:
        """Takes as the header the first row that has the most of the named columns.

        That also settles the separator. DuckDB's sniffer is not asked, because it takes decimal
        commas for separators, and a title that a spreadsheet has padded for the header.
        """
        wanted = {_folded(name) for _, name in self._named()}
        candidates = [
            (row, separator, cells)
            for separator in _SEPARATORS
            for row, (_, cells) in enumerate(
                itertools.islice(self._records(separator), _MAX_ROWS_ABOVE_HEADER), start=1
            )
        ]
        if not candidates:
            raise ConfigError(f"{self._path} is empty.")

        def likeness(candidate: tuple[int, str, list[str]]) -> tuple[int, int]:
            row, _, cells = candidate
            if matches := len(wanted.intersection(map(_folded, cells))):
                return matches, -row
            return 0, sum(any(map(str.isalpha, cell)) for cell in cells)  # only for the message

        self._header_row, self._separator, header = max(candidates, key=likeness)
        while header and not header[-1].strip():
            header.pop()
        # One more column catches a row with too many cells, whose values would have shifted.
        columns = ", ".join(f"c{place}: 'VARCHAR'" for place in range(len(header) + 1))
        self._set(separator=self._separator, compression="gzip" if self._is_compressed else "none")
        self._source = f"""(FROM (
            SELECT row_number() OVER () AS n, * FROM read_csv(
                getvariable('path'), columns = {{{columns}}}, sep = getvariable('separator'),
                encoding = getvariable('encoding'), compression = getvariable('compression'),
                quote = '"', escape = '"', header = false, auto_detect = false,
                hive_partitioning = false, null_padding = true, strict_mode = false,
                parallel = false, buffer_size = 4_194_304
            )) WHERE n > {self._header_row})"""
        return [name.strip() for name in header], ["VARCHAR"] * len(header)

    def _records(self, separator: str) -> Iterator[tuple[int, list[str]]]:
        """Yields the rows that DuckDB numbers, which are not the empty ones, each with its line."""
        encoding = self._config.encoding.replace("utf-8", "utf-8-sig")
        opener = gzip.open if self._is_compressed else open
        with opener(self._path, "rt", encoding=encoding, newline="") as file:
            reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
            yield from ((reader.line_num, cells) for cells in reader if cells)

    def _find(self, key: str, name: str) -> Column:
        """Finds a column by its exact name, or else in any letter case."""
        header = list(enumerate(self._header))
        places = [place for place, found in header if found == name] or [
            place for place, found in header if _folded(found) == _folded(name)
        ]
        where = f"{self._setting}.{key}: {self._path}"
        if not places:
            raise ConfigError(f"{where} has no column {name!r}. {suggest(name, self._header)}")
        if len(places) > 1:
            raise ConfigError(
                f"{where} has {name!r} as column {places[0] + 1} and as column {places[1] + 1}. "
                "Rename one."
            )
        return Column(key, self._header[places[0]], places[0])

    def _entries(self, column: Column) -> list[Column]:
        if not self._types[column.place].endswith("]"):
            return [column]
        query = f"SELECT min(len(c{column.place})), max(len(c{column.place})) FROM {self._source}"
        ((shortest, longest),) = self._database.sql(query).fetchall()
        if not longest or shortest != longest or column.setting not in ("observations", "actions"):
            raise ConfigError(
                f"{self._setting}.{column.setting}: the column {column.name!r} of {self._path} "
                f"holds lists of {shortest} to {longest} numbers. Only an observation or an action "
                "may be a list, and of one length."
            )
        return [column._replace(entry=entry) for entry in range(1, longest + 1)]

    def chunks(self) -> Iterator[Chunk]:
        """Yields all rows that are not blank. Raises ConfigError for a cell that is ambiguous."""
        with self._explaining():
            for batch in self._sorted().to_arrow_reader(_CELLS_PER_CHUNK // len(self.columns) + 1):
                rows, labels, has_label, has_time, overflows = (
                    np.asarray(column) for column in batch.columns[:5]
                )
                cells = batch.columns[5:]
                values = np.stack([np.asarray(column) for column in cells], 1)
                # A row with no number at all holds units, a repeated header or a footnote.
                is_data = np.isfinite(values).any(1)
                for column, cell in zip(self.columns, cells, strict=True):
                    if cell.null_count and (is_bad := np.asarray(cell.is_null()) & is_data).any():
                        raise ConfigError(
                            f"{self.where(rows[is_bad].min(), column)} is not a number. Correct "
                            f"it, or if it marks a gap, add it to {self._setting}.missing."
                        )
                self._refuse(*(rows[is_data & bad] for bad in (overflows, ~has_time, ~has_label)))
                yield Chunk(rows, labels, values)

    def _refuse(self, too_long: Array, without_time: Array, without_label: Array) -> None:
        """Raises for the first of these rows, if there is any."""
        if len(too_long):
            raise ConfigError(
                f"{self.where(too_long.min())} has more cells than the header's "
                f"{len(self._header)} columns. Put quotes around any that holds "
                f"{self._separator!r}."
            )
        if len(without_time):
            raise ConfigError(
                f"{self.where(without_time.min(), self._keys['time'])} is neither a number nor a "
                "time such as 2024-01-31 12:00:00. Correct it, or if the rows are in order, leave "
                f"out {self._setting}.time."
            )
        if len(without_label):
            raise ConfigError(
                f"{self.where(without_label.min(), self._keys['episode'])} names no episode. Fill "
                "it in, or remove the row."
            )

    def _sorted(self) -> "DuckDBPyRelation":
        """Returns the query for each row's number, its label, three checks and its values."""
        episode, time = (self._keys.get(key) for key in ("episode", "time"))
        label = f"nfc_normalize(trim(c{episode.place}::VARCHAR))" if episode else "'all'"
        instant = "0"
        if time:
            instant = f"coalesce({self._number(time)}, seconds(c{time.place}::VARCHAR))"
        overflow = f"trim(c{len(self._header)})" if self._separator else "''"
        values = ", ".join(f"{self._number(c)} AS v{i}" for i, c in enumerate(self.columns))
        used = (f"c{column.place}" for column in (*self._keys.values(), *self.columns))
        is_blank = " AND ".join(f"coalesce(trim({cell}::VARCHAR), '') = ''" for cell in used)
        order = ["try_cast(label AS DOUBLE), label"] * bool(episode) + ["instant"] * bool(time)
        query = f"""
            SELECT n, hash(label), coalesce(label <> '', false), coalesce(isfinite(instant), false),
                coalesce(overflow <> '', false), COLUMNS('^v[0-9]+$')
            FROM (
                SELECT n, {label} AS label, {instant} AS instant, {overflow} AS overflow, {values}
                FROM {self._source} WHERE NOT ({is_blank})
            ) {f"ORDER BY {', '.join(order)}, n" if order else ""}"""
        return self._database.sql(query)

    def _number(self, column: Column) -> str:
        if not self._is_text(column):
            return f"coalesce({_cell(column)}::DOUBLE, 'NaN')"
        return f"number({_cell(column)}::VARCHAR, {self._has_decimal_comma})"

    def _is_text(self, column: Column) -> bool:
        kind = self._types[column.place]
        return not re.fullmatch(_NUMERIC, kind.rpartition("[")[0] if column.entry else kind)

    @functools.cached_property
    def _has_decimal_comma(self) -> bool:
        """Returns whether only a decimal comma makes numbers of the cells. It never guesses."""
        columns = [*self.columns, *filter(None, [self._keys.get("time")])]
        texts = [column for column in columns if self._is_text(column)]
        if self._config.decimal:
            return self._config.decimal == ","
        cells = [f"{_cell(column)}::VARCHAR" for column in texts]
        has_comma = " OR ".join(f"contains({cell}, ',')" for cell in cells)
        if not self._database.sql(f"FROM {self._source} WHERE {has_comma} LIMIT 1").fetchall():
            return False

        def first(condition: str) -> str:
            """Returns where the first cell is for which the condition holds, if there is one."""
            found = self._database.sql(f"""
                SELECT n, place FROM (
                    SELECT n, unnest(range({len(cells)})) AS place,
                        unnest([{", ".join(cells)}]) AS cell
                    FROM {self._source}
                ) WHERE {condition} LIMIT 1""").fetchall()
            return self.where(found[0][0], texts[found[0][1]]) if found else ""

        only_point = first(_only("'.'", "with_point", "with_comma"))
        only_comma = first(_only("','", "with_comma", "with_point"))
        if only_point and only_comma:
            raise ConfigError(
                f"{only_comma} has a decimal comma, but {only_point} has a point. Use one of them."
            )
        is_open = not (only_point or only_comma)
        if is_open and (either := first("contains(cell, ',') AND with_comma(cell) IS NOT NULL")):
            raise ConfigError(
                f"{either} may have a decimal comma, or one between thousands. Set "
                f"{self._setting}.decimal to ',' or to '.'."
            )
        return bool(only_comma)

    def where(self, row: int, column: Column | None = None) -> str:
        """Returns words that lead the user to a row, or to a cell and its value."""
        if not self._separator:
            place, cell = f"row {row:,}", ""
            if column:
                query = f"SELECT {_cell(column)}::VARCHAR FROM {self._source} WHERE n = {row}"
                cell = self._database.sql(f"{query} LIMIT 1").fetchall()[0][0] or ""
        else:
            line, cells = next(itertools.islice(self._records(self._separator), row - 1, None))
            place = f"line {line}"
            cell = cells[column.place] if column and column.place < len(cells) else ""
        if not column:
            return f"{self._path}, {place}"
        value = repr(cell[:40]) if cell.strip() else "the blank cell"
        return f"{self._path}, {place}, column {column.name!r}: {value}"

    def _set(self, **variables: Any) -> None:
        for name, value in variables.items():
            self._database.execute(f"SET VARIABLE {name} = ?", [value])

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        import duckdb

        try:
            yield
        except (duckdb.Error, OSError, UnicodeError, EOFError, csv.Error) as error:
            if isinstance(error, UnicodeError) or "Invalid unicode" in str(error):
                raise ConfigError(
                    f"{self._path} is not {self._config.encoding} text. Set {self._setting}."
                    "encoding to latin-1 or utf-16, or save the table as UTF-8 CSV."
                ) from None
            reason = " ".join(str(error).partition("Possible")[0].split())[:300]
            raise ConfigError(f"Cannot read {self._path}: {reason}") from None


def _cell(column: Column) -> str:
    return f"c{column.place}[{column.entry}]" if column.entry else f"c{column.place}"


def _only(mark: str, reader: str, other: str) -> str:
    """Returns the condition that a cell has a decimal mark, and only its reader can read it."""
    is_only_reader = f"{reader}(cell) IS NOT NULL AND {other}(cell) IS NULL"
    return f"CASE WHEN contains(cell, {mark}) THEN {is_only_reader} END"


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
