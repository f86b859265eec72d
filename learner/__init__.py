"""This package holds the training loop. It is internal: run it with `headrace learner`."""
