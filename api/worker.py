"""The program that evaluates, exports, records or sweeps for a Python caller.

An environment that crashes, hangs or changes the process thus cannot harm the caller.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ..core.imports import require_extra, require_training
from ..core.machine import importing
from ..core.stopping import Stop, Stopped
from ..experiment.sources import gather
from ..launch.process import Process
from .children import JOB_VARIABLE

_STOP_SECONDS = 8.0


def _evaluate(stop: Stop, assignments: list[str], **options: Any) -> dict[str, Any]:
    stop.enforce(_STOP_SECONDS)
    with importing():
        from ..evaluation.episodes import Evaluation, evaluate

    options["changes"] = gather(None, {}, assignments)
    return evaluate(TypeAdapter(Evaluation).validate_python(options), stop)


def _export(stop: Stop, folder: str, checkpoint: str, path: str, policy: str | None) -> str:
    require_extra("onnx", "onnx", "onnxscript", "onnxruntime")
    stop.enforce(0.1)  # tracing ignores requests to stop, and there is nothing to save
    with importing():
        from ..evaluation.export import export_onnx

    return export_onnx(Path(folder), checkpoint, Path(path), policy)


def _record(stop: Stop, **options: Any) -> dict[str, Any]:
    stop.enforce(_STOP_SECONDS)
    with importing():
        from ..evaluation.recording import Recording, record

    return record(TypeAdapter(Recording).validate_python(options), stop)


def _sweep(
    stop: Stop, out: str, source: str | None, assignments: list[str], jobs: int | None, **plan: Any
) -> None:
    from ..launch.sweep import make_plan, run_sweep

    settings = gather(source, {}, assignments)
    run_sweep(Path(out), make_plan(Path(out), settings, **plan), jobs, stop)


_JOBS: dict[str, Callable[..., Any]] = {
    "evaluate": _evaluate,
    "export": _export,
    "record": _record,
    "sweep": _sweep,
}


def main() -> None:
    process = Process()
    name, options = json.loads(os.environ.pop(JOB_VARIABLE))
    status = 0
    try:
        require_training()
        process.tell_parent("result", _JOBS[name](process.stop, **options))
    except Stopped:
        pass
    except Exception as error:
        status = process.fail(error)
    process.flush()
    os._exit(status)  # without waiting for threads that an environment left


if __name__ == "__main__":
    main()
