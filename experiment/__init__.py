"""The settings of a run, its presets, and how they are resolved. Needs no torch."""
