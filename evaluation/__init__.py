"""Plays, films and records a trained policy."""
