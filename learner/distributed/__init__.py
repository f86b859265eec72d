"""The ranks of a learner, and how they stay in step."""
