"""This package implements behaviour cloning."""
