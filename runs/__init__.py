"""The run folder: checkpoints, metrics and the report. Needs no torch."""
