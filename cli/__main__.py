"""Starts the command, and takes over signals before anything slow is imported."""

import os

from ..core.machine import importing
from ..core.stopping import Stopped
from ..launch.process import Process


def main() -> None:
    process = Process()
    try:
        with importing():
            from .commands import app

        app(obj=process, prog_name="headrace")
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
