"""Sends a run's settings and metrics to MLflow."""

import re
import time
from pathlib import Path
from typing import Any

from ...core.files import write_whole
from ..settings import flat_settings

_RUN_ID = "mlflow-run-id"
_FLUSH_SECONDS = 2.0
_MOST_WAITING = 1000


class MlflowLogger:
    def __init__(
        self, folder: Path, tracking_uri: str | None = None, experiment: str = "headrace"
    ) -> None:
        """A resumed run goes on in the same MLflow run."""
        import mlflow

        self._client = mlflow.MlflowClient(tracking_uri)
        self._entities: Any = mlflow.entities
        self._waiting: list[Any] = []
        self._next_flush = 0.0
        if (folder / _RUN_ID).exists():
            self._run = (folder / _RUN_ID).read_text()
            self._client.update_run(self._run, "RUNNING")
            return
        known = self._client.get_experiment_by_name(experiment)
        number = known.experiment_id if known else self._client.create_experiment(experiment)
        self._run = self._client.create_run(number, run_name=folder.name).info.run_id
        write_whole(folder / _RUN_ID, self._run)
        settings = flat_settings(folder).items()
        self._client.log_batch(
            self._run, params=[self._entities.Param(_name(key), text) for key, text in settings]
        )

    def after_update(self, metrics: dict[str, Any]) -> None:
        now = int(time.time() * 1000)
        self._waiting += [
            self._entities.Metric(_name(name), value, now, metrics["steps"])
            for name, value in metrics.items()
            if value is not None and name != "steps"
        ]
        if len(self._waiting) >= _MOST_WAITING or time.monotonic() >= self._next_flush:
            self._flush()

    def close(self, reason: str) -> None:
        self._flush()
        self._client.set_terminated(self._run, "FAILED" if reason.startswith("failed") else None)

    def _flush(self) -> None:
        self._client.log_batch(self._run, self._waiting)
        self._waiting = []
        self._next_flush = time.monotonic() + _FLUSH_SECONDS


def _name(name: str) -> str:
    """MLflow refuses most signs, and a name that is not a plain relative path."""
    parts = re.sub(r"[^\w\-. /]", "_", name).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)
