"""This package starts, watches and ends the processes of a run."""
