"""Loggers: code that follows a run's metrics from outside the learner. It needs no torch."""
