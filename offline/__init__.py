"""This internal package reads and writes datasets, and tracks what a run has trained on."""
