"""The training loop. Only `algorithm` is public: use the rest through `headrace learner`."""
