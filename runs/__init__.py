"""This package reads and writes a run's checkpoints, metrics and report. It needs no torch."""
