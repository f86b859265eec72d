"""The `headrace` command. Internal."""
