"""Sends a run's settings and metrics to Weights & Biases."""

import secrets
from pathlib import Path
from typing import Any

from ...core.files import write_whole
from ..settings import flat_settings

_RUN_ID = "wandb-run-id"


class WandbLogger:
    def __init__(self, folder: Path, **options: Any) -> None:
        """`options` are those of `wandb.init`. A resumed run goes on in the same W&B run."""
        import wandb

        if not (folder / _RUN_ID).exists():
            write_whole(folder / _RUN_ID, secrets.token_hex(6))
        usual: dict[str, Any] = {
            "name": folder.name,
            "dir": folder,
            "id": (folder / _RUN_ID).read_text(),
            "resume": "allow",
            "config": flat_settings(folder),
            "allow_val_change": True,  # a resume may change settings
        }
        self._run = wandb.init(**usual | options)
        # W&B's own step must rise with each row, and off-policy updates need not bring new steps.
        self._run.define_metric("*", step_metric="steps")

    def after_update(self, metrics: dict[str, Any]) -> None:
        self._run.log({name: value for name, value in metrics.items() if value is not None})

    def close(self, reason: str) -> None:
        self._run.finish(exit_code=int(reason.startswith("failed")))
