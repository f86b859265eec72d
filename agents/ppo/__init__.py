"""This package implements proximal policy optimisation."""
