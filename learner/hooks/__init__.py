"""What a rank does between updates."""
