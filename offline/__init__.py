"""Datasets: reading them, and what a run has had of one. Internal."""
