"""The built-in loggers send a run's settings and metrics to MLflow and to W&B."""

import contextlib
import itertools
import os
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ..core.files import locked, write_atomically
from ..core.stopping import Ending
from .folder import flat_settings

_MLFLOW_RUN_ID = "mlflow-run-id"
_FLUSH_SECONDS = 2.0
_MAX_PENDING = 1000
_MAX_VALUE_LENGTH = 6000
_SQLITE = "sqlite:///"

_WANDB_RUN_ID = "wandb-run-id"


class MlflowLogger:
    def __init__(
        self, folder: Path, tracking_uri: str | None = None, experiment: str = "headrace"
    ) -> None:
        """Starts an MLflow run. A resumed run continues its earlier one, if that still exists."""
        import mlflow

        self._entities: Any = mlflow.entities
        self._error: Any = mlflow.exceptions.MlflowException
        self._pending: list[Any] = []
        self._next_flush = 0.0
        with _locking_sqlite(tracking_uri or mlflow.get_tracking_uri()):
            self._client = mlflow.MlflowClient(tracking_uri)
            run = self._earlier_run(folder) or self._new_run(folder, experiment)
        self._run = run.info.run_id
        self._log_settings(flat_settings(folder), run.data.params, run.data.tags)

    def _earlier_run(self, folder: Path) -> Any:
        try:
            run = self._client.get_run((folder / _MLFLOW_RUN_ID).read_text().strip())
        except FileNotFoundError:
            return None
        except self._error as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        if run.info.lifecycle_stage != "active":
            return None
        self._client.update_run(run.info.run_id, "RUNNING")
        return run

    def _new_run(self, folder: Path, experiment: str) -> Any:
        if not self._client.get_experiment_by_name(experiment):
            try:
                self._client.create_experiment(experiment)
            except self._error as error:  # another run of the sweep may have been quicker
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        experiment_id = self._client.get_experiment_by_name(experiment).experiment_id
        run = self._client.create_run(experiment_id, run_name=folder.name)
        write_atomically(folder / _MLFLOW_RUN_ID, run.info.run_id)
        return run

    def _log_settings(
        self, settings: dict[str, str], params: dict[str, str], tags: dict[str, str]
    ) -> None:
        """Logs each setting as a parameter, and shows what a resume has changed.

        MLflow's parameters cannot be changed. A changed setting therefore gets another parameter,
        `KEY - value 2` and so on, and a tag `KEY` that always has its current value.
        """
        new_params = []
        new_tags = []
        for key, whole_text in settings.items():
            name, text = _mlflow_name(key), whole_text[:_MAX_VALUE_LENGTH]
            if name not in params:
                new_params.append(self._entities.Param(name, text))
            elif tags.get(name, params[name]) != text:
                later = (f"{name} - value {number}" for number in itertools.count(2))
                unused = next(each for each in later if each not in params)
                new_params.append(self._entities.Param(unused, text))
                new_tags.append(self._entities.RunTag(name, text))
        self._client.log_batch(self._run, params=new_params, tags=new_tags)

    def after_update(self, metrics: dict[str, Any]) -> None:
        now = int(time.time() * 1000)
        self._pending += [
            self._entities.Metric(_mlflow_name(name), value, now, metrics["steps"])
            for name, value in metrics.items()
            if value is not None and name != "steps"
        ]
        if len(self._pending) >= _MAX_PENDING or time.monotonic() >= self._next_flush:
            self._flush()

    def close(self, reason: Ending) -> None:
        self._flush()
        self._client.set_terminated(self._run, "FAILED" if reason.outcome == "failed" else None)

    def _flush(self) -> None:
        self._client.log_batch(self._run, self._pending)
        self._pending = []
        self._next_flush = time.monotonic() + _FLUSH_SECONDS


@contextlib.contextmanager
def _locking_sqlite(tracking_uri: str) -> Iterator[None]:
    """Keeps other runs waiting, since two that create a new SQLite store's tables both fail."""
    if not tracking_uri.startswith(_SQLITE):
        yield
        return
    lock = Path(unquote(tracking_uri.removeprefix(_SQLITE).partition("?")[0]) + ".lock")
    lock.parent.mkdir(parents=True, exist_ok=True)
    os.close(os.open(lock, os.O_CREAT | os.O_RDONLY, 0o666))
    with locked(lock, wait=True):
        yield


def _mlflow_name(name: str) -> str:
    """Returns a name that MLflow accepts: a plain relative path, with little punctuation."""
    parts = re.sub(r"[^\w\-. /]", "_", name).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)


class WandbLogger:
    def __init__(self, folder: Path, **options: Any) -> None:
        """Passes `options` to `wandb.init`. A resumed run continues in the same W&B run."""
        import wandb

        if not (folder / _WANDB_RUN_ID).exists():
            write_atomically(folder / _WANDB_RUN_ID, secrets.token_hex(6))
        defaults: dict[str, Any] = {
            "name": folder.name,
            "dir": folder,
            "id": (folder / _WANDB_RUN_ID).read_text(),
            "resume": "allow",
            "config": flat_settings(folder),
            "allow_val_change": True,  # a resume may change settings
        }
        self._run = wandb.init(**defaults | options)
        # W&B's own step must rise with each row, and off-policy updates need not bring new steps.
        self._run.define_metric("*", step_metric="steps")

    def after_update(self, metrics: dict[str, Any]) -> None:
        self._run.log({name: value for name, value in metrics.items() if value is not None})

    def close(self, reason: Ending) -> None:
        self._run.finish(exit_code=int(reason.outcome == "failed"))
