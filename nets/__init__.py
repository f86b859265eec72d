"""Encoders, recurrent cores and action distributions, which depend on no algorithm."""
