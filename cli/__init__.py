"""This package implements the `headrace` command. It is internal."""
