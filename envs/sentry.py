"""The sentry is the process behind a `Watchdog`. It is a script that imports nothing of ours.

A thread could not do its job, since native code can hang while it holds the GIL.
"""

import mmap
import os
import select
import signal
import sys

CALL, LIMIT_MS, OVERDUE = range(3)
"""These index the shared integers: the current call or 0, its time limit, and the last to hang."""
SHARED_BYTES = 3 * 8

INTERRUPT = signal.SIGURG  # ignored where no handler could be set
END = signal.SIGVTALRM  # unlike SIGALRM and SIGUSR1, rarely in use
_GRACE_SECONDS = 2.0


def is_suspended(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:  # noqa: PTH123 (pathlib is slow to import)
            return stat.read().rpartition(b")")[2].split()[0] in (b"T", b"t")
    except OSError:
        return False


def _watch(pid: int, shared: memoryview, tick: float, lifeline: int) -> None:
    """Watches until the process ends or the lifeline closes.

    It counts ticks, since a clock would run on while the process is suspended.
    """
    closed = select.poll()
    closed.register(sys.stdin, select.POLLIN)
    if lifeline >= 0:
        closed.register(lifeline, select.POLLHUP)
    watched = 0
    waited = 0.0
    while not closed.poll(1000 * tick) and os.getppid() == pid:
        call = shared[CALL]
        limit = shared[LIMIT_MS] / 1000
        if not call or call != watched or is_suspended(pid):
            watched = call
            waited = 0.0
            continue
        waited += tick
        if waited >= limit and shared[OVERDUE] != call:
            shared[OVERDUE] = call
            os.kill(pid, INTERRUPT)
        elif waited >= limit + _GRACE_SECONDS:
            print(
                f"An environment has hung for over {limit:g} s (env.timeout_seconds) and cannot "
                f"be interrupted, so process {pid} ends here:",
                file=sys.stderr,
                flush=True,
            )
            os.kill(pid, END)
            waited = 0.0


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    pid, descriptor, tick, lifeline = sys.argv[1:]
    shared = memoryview(mmap.mmap(int(descriptor), SHARED_BYTES)).cast("q")
    _watch(int(pid), shared, float(tick), int(lifeline))
    if int(lifeline) >= 0:
        os.killpg(int(pid), signal.SIGKILL)
