"""Distributed, prioritized DQN."""
