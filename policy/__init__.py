"""What actor and learner must agree on. Internal."""
