"""Gymnasium, Procgen and EnvPool behind one vector interface. Internal."""
