"""`headrace sweep`: many runs of `headrace train`, over seeds and a grid or a search."""
