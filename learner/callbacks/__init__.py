"""The callbacks do all of the learner's work between updates, each with one concern."""
