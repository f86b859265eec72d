"""This package implements distributed DQN with prioritized replay."""
