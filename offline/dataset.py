"""Opens a dataset of whichever kind its path holds."""

import re
from pathlib import Path

from ..core.columns import ColumnsConfig
from ..core.errors import ConfigError
from ..core.objects import given_object, is_given
from .config import DataConfig
from .episodes import Dataset
from .minari_dataset import MinariDataset
from .table_dataset import TableDataset

_TABLE_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet", ".pq")


def open_dataset(config: DataConfig, setting: str = "dataset") -> Dataset:
    """Returns the dataset. `setting` is the name of its group of settings, for messages."""
    if tables := find_tables(config.path, setting):
        return TableDataset(tables, config, setting)
    for name, value in config.columns():
        if value != ColumnsConfig.model_fields[name].default:
            raise ConfigError(
                f"{setting}.{name} is for a table, and {config.path} is a Minari dataset. "
                "Remove it."
            )
    return MinariDataset(config.path, setting)


def find_tables(source: str, setting: str = "dataset") -> list[Path]:
    """Returns the table files that a path names, or none for a Minari dataset."""
    if is_given(source):  # a DataFrame, which the caller has written to a file
        return [given_object(source, f"{setting}.path")]
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if not path.exists():
        if re.fullmatch(r"\w[\w/-]*-v\d+", source):  # Minari's id
            return []
        raise ConfigError(f"{setting}.path {source!r}: there is no such file or folder.")
    if any((folder / "metadata.json").exists() for folder in (path, path / "data")):
        return []
    tables = [
        file
        for file in sorted(path.rglob("*"))
        if file.name.lower().endswith(_TABLE_SUFFIXES)
        and file.is_file()
        and not any(part.startswith((".", "_")) for part in file.relative_to(path).parts)
    ]
    if not tables:
        raise ConfigError(
            f"{setting}.path {source!r} holds no CSV or Parquet file, and no Minari dataset."
        )
    return tables
