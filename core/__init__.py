"""What every part shares. Internal."""
