"""Registers MinAtar's games, which importing `minatar` does not do."""

import minatar.gym

minatar.gym.register_envs()
