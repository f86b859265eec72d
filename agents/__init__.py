"""Each agent has a folder here, beside the code they share. `headrace.api.agent` is public."""
