"""The training loop. Internal: use it through `headrace learner`."""
