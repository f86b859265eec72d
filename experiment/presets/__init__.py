"""Experiment files that ship with Headrace."""
