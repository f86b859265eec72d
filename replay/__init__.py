"""The replay server. Internal: use it through `headrace replay`."""
