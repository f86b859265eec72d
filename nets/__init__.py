"""Encoders, recurrent cores and distributions: plain modules that know of no algorithm."""
