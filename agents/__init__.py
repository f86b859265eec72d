"""One folder an agent, and what the agents share. `headrace.api.agent` has the public names."""
