"""Starts the command, and takes over signals before anything slow is imported."""

import os
import sys

from ..core.machine import importing
from ..core.stopping import Stopped
from ..launch.process import Process


def _run(process: Process) -> None:
    if process.parent and sys.argv[1:2] == ["inspect"]:  # only a launcher starts this
        from .roles import inspect

        inspect(process, os.environ.get("HEADRACE_TOKEN"))
        return
    with importing():
        from .commands import app

    app(obj=process, prog_name="headrace")


def main() -> None:
    process = Process()
    try:
        _run(process)
        status = 0
    except SystemExit as exit_request:
        status = exit_request.code if isinstance(exit_request.code, int) else 1
    except Stopped:
        status = 0
    except Exception as error:
        status = process.fail(error)
    process.flush()
    # Our files are closed. A normal exit would wait for any thread that an environment left.
    os._exit(status or process.stop.exit_status)


if __name__ == "__main__":
    main()
