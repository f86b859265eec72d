"""The tables that each kind of algorithm needs. The server works them out with no environment."""

from ..agents.spec import ORDERS, REPORTS, TABLE
from ..core.imports import is_import_path
from ..core.validation import validate
from ..replay.config import ReplayConfig, TableConfig
from .sources import Raw, group_of

_DEFAULTS: dict[str, Raw] = {
    "dqn": {
        "sampler": "prioritized",
        "priority_exponent": 0.6,
        "max_steps": 1_000_000,
        "min_size": 256,
        "samples_per_insert": 8,
    },
    "bc": {"sampler": "uniform", "max_times_sampled": 1, "max_steps": 65_536},
}
_SIDE_TABLES: dict[str, Raw] = {
    "dqn": {REPORTS: {"max_bytes": "16MB", "on_full": "drop-oldest"}},
    "bc": {ORDERS: {"max_bytes": "1MB", "max_items": 1024}},
}


def kind_of(raw: Raw) -> str:
    """As `AlgorithmConfig.kind`, before the settings are whole."""
    algorithm, usual = group_of(raw, "algorithm"), "bc" if "dataset" in raw else "ppo"
    named = str(algorithm.get("type", usual))
    return str(algorithm.get("like") or usual) if is_import_path(named) else named


def table_defaults(raw: Raw) -> Raw:
    defaults, tables = _DEFAULTS.get(kind_of(raw), {}), group_of(group_of(raw, "replay"), "tables")
    if tables:
        return {"replay": {"tables": {TABLE: defaults}}} if TABLE in tables else {}
    return {"replay": defaults}


def with_side_tables(config: ReplayConfig, kind: str) -> ReplayConfig:
    side = {name: validate(TableConfig, raw) for name, raw in _SIDE_TABLES.get(kind, {}).items()}
    return (
        config.model_copy(update={"tables": config.all_tables | side | config.tables})
        if side
        else config
    )


def check_table(config: ReplayConfig, kind: str, steps: int, items: int, ranks: int) -> None:
    """For batches of so many steps and items. Raises ValueError, as a validator does."""
    if (table := config.all_tables.get(TABLE)) is None:
        raise ValueError(f"training needs a table named {TABLE!r} in replay.tables")
    for bound, needed in (("max_steps", steps), ("max_items", items)):
        if (getattr(table, bound) or needed) < needed:
            raise ValueError(f"a batch can never fit: raise replay.{bound} to {needed} or more")
    if kind == "dqn":
        _check_buffer(table, steps // items, items // ranks)
    elif table.sample_limit != 1:
        raise ValueError("each trajectory is used once: set replay.max_times_sampled to 1")
    elif kind == "bc":
        _check_lossless(table)
    elif table.min_size > items // ranks:
        raise ValueError(
            f"replay.min_size must be at most a rank's share of a batch, {items // ranks}"
        )


def _check_buffer(table: TableConfig, unroll: int, share: int) -> None:
    if table.max_steps and table.max_steps < (needed := table.min_size * unroll):
        raise ValueError(
            f"replay.min_size can never be reached: raise replay.max_steps to {needed}"
        )
    if (ratio := table.samples_per_insert) and 2 * table.ratio_tolerance < share + ratio:
        raise ValueError(
            f"for such batches, raise replay.ratio_tolerance to {(share + ratio) / 2:g}"
        )


def _check_lossless(table: TableConfig) -> None:
    if table.full_policy != "block":
        raise ValueError("a dataset's table must lose nothing: set replay.on_full to block")
    for key in ("max_policy_lag", "max_age_seconds", "samples_per_insert", "min_size"):
        if getattr(table, key) != TableConfig.model_fields[key].default:
            raise ValueError(f"replay.{key} does not apply to a dataset")
