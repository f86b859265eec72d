"""Gives the holes in the heap back to the system."""

from ...core.machine import HeapTrimmer
from .hook import Hook, Metrics


class TrimHeap(Hook):
    def __init__(self) -> None:
        self._trimmer = HeapTrimmer()

    def after_update(self, metrics: Metrics) -> None:
        self._trimmer.after_work()
