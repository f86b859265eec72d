"""This package implements soft actor-critic."""
