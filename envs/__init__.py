"""Gymnasium, Procgen, Atari and EnvPool behind one vector interface. Internal."""
