"""This package implements IMPALA."""
