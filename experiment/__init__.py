"""This package has a run's settings and presets, and resolves them. It needs no torch."""
