"""This package implements phasic policy gradient."""
