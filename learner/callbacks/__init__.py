"""All that the learner does between updates, with one concern to each callback."""
