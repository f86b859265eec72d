"""The rollout loop. Internal: use it through `headrace actor`."""
