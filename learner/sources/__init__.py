"""The kinds of table that a rank takes its shares from."""
